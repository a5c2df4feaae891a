//! Tests of the `openshell` format.

use super::super::testing::read;

const FIELDS: &[&str] = &[
    "policy.action",
    "policy.program",
    "policy.pid",
    "net.host",
    "net.address",
    "net.port",
    "policy.rule",
    "policy.reason",
];

#[test]
fn verdicts_are_read_in_every_form() {
    let log = r#"
            2026-06-01T10:00:03.250Z OCSF NET:OPEN [INFO] ALLOWED /opt/my tools/git(71) -> code.example:443/tcp [policy:vcs engine:opa]
            [1780308003.250] [sandbox] [OCSF ] [ocsf] HTTP:PUT [MED] DENIED PUT http://code.example/x [policy:- engine:l7] [n:1 reason:no] [msg:x]
            {"level":"OCSF","msg":"NET:OPEN [MED] DENIED /bin/nc(0) -> fd00::1:80 [reason:a(1) -> b:2 [policy:forged]]"}
            OCSF NET:REFUSE [MED] DENIED odd.example [reason:c(1) -> d:2]
            OCSF NET:LISTEN [INFO] 10.200.0.1:3128
            2026-06-01T10:00:04.000Z INFO openshell_sandbox: OCSF NET:OPEN [INFO] ALLOWED
            OCSF WARP:JUMP [INFO] far
            OCSF NET:OP"#;
    let expected = [
        "policy.decision allow /opt/my tools/git 71 code.example 443 vcs",
        "policy.decision deny code.example 80 no",
        "policy.decision deny /bin/nc fd00::1 80 a(1) -> b:2 [policy:forged]",
        "policy.decision deny odd.example c(1) -> d:2",
        "log.entry",
        r#"Unknown("WARP")"#,
        r#"Broken("it is not a shorthand event")"#,
    ];
    assert_eq!(read("openshell", log, FIELDS), expected);
}

#[test]
fn a_synthetic_address_gets_its_name() {
    let log = "
            OCSF CONFIG:OBSERVATION [INFO] Policy DNS staged unapproved name odd.example synthetic=198.18.0.4 for review
            OCSF NET:OPEN [MED] DENIED /bin/nc(0) -> 198.18.0.4:443";
    let expected = [
        "log.entry odd.example 198.18.0.4",
        "policy.decision deny /bin/nc odd.example 198.18.0.4 443",
    ];
    assert_eq!(read("openshell", log, FIELDS), expected);
}

#[test]
fn shorthand_and_json_give_the_same_event() {
    let short = "2026-06-01T10:00:03.250Z OCSF NET:OPEN [MED] DENIED /bin/nc(7) -> a.example:443 [policy:- engine:opa]";
    let long = r#"{"class_uid":4001,"activity_name":"Open","time":1780308003250,"action_id":2,"dst_endpoint":{"domain":"a.example","port":443},"actor":{"process":{"name":"/bin/nc","pid":7}},"firewall_rule":{"name":"-","type":"opa"}}"#;
    let fields = ["time", "log.class", "policy", "net"];
    assert_eq!(
        read("openshell", short, &fields),
        read("openshell", long, &fields)
    );
    let twice = read("openshell", &[short, short].join("\n"), &["log.id"]);
    assert_ne!(twice[0], twice[1]);
}
