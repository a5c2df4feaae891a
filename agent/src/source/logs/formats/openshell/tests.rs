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

#[test]
fn an_audited_request_keeps_its_tool_and_a_finding_its_severity() {
    let log = r#"
            OCSF HTTP:POST [INFO] ALLOWED POST http://m.example:443/mcp [policy:p engine:l7-mcp] [msg:JSONRPC_L7_REQUEST decision=audit rule_methods=tools/call tools=drop reason=not listed]
            OCSF HTTP:POST [MED] DENIED POST http://m.example:443/mcp [policy:p engine:l7-mcp] [reason:JSONRPC_L7_REQUEST decision=deny rule_methods=tools/call tools=find]
            OCSF HTTP:GET [INFO] ALLOWED GET http://m.example:443/ [policy:p engine:l7]
            OCSF FINDING:BLOCKED [HIGH] "Proxy bypass" [type:bypass]"#;
    let expected = [
        "policy.decision allow true drop medium",
        "policy.decision deny find medium",
        "policy.decision allow",
        "log.entry high",
    ];
    assert_eq!(
        read(
            "openshell",
            log,
            &[
                "policy.action",
                "policy.audited",
                "policy.tool",
                "log.severity"
            ]
        ),
        expected
    );
}

const PROXY: &str = "2026-05-04T08:00:00.000001Z  INFO openshell_sandbox::proxy:";
const ALLOW: &str = r#"action="allow" engine="opa" policy=web reason="""#;
const DENY: &str = r#"action="deny" engine="opa" policy="-" reason="#;

fn plain(message: &str, binary: &str, cmdline: &str, verdict: &str) -> String {
    let request = if message == "FORWARD " {
        " method=GET path=/x?key=1"
    } else {
        ""
    };
    format!(
        "{PROXY} {message}src_addr=10.200.0.2 src_port=5 proxy_addr=10.200.0.1:3128 dst_host=a.example dst_port=443{request} \
         binary={binary} binary_pid=7 ancestors=/bin/sh -> /bin/node cmdline={cmdline} {verdict}"
    )
}

#[test]
fn plain_lines_are_verdicts() {
    let log = [
        plain("CONNECT ", "/opt/my tools/curl", "-", &format!("{DENY}not in policy 'web'")),
        plain("", "/bin/curl", "-", &format!(r#"{ALLOW} connect_msg="CONNECT_L7""#)),
        plain("FORWARD ", "/bin/curl", "/a, /b", ALLOW),
        format!("{PROXY} FORWARD blocked: internal IP without allowed_ips dst_host=b.example dst_port=80 reason=it is private"),
        format!("{PROXY} Proxy listening (tcp) addr=10.200.0.1:3128"),
        "2026-05-04T08:00:01Z  INFO openshell_sandbox::l7::relay: L7_REQUEST dst_host=a.example dst_port=443 policy=web \
         l7_protocol=\"rest\" l7_action=PUT l7_target=/y l7_decision=\"audit\" l7_deny_reason=PUT is not allowed".into(),
        "2026-05-04T08:00:02Z  WARN openshell_sandbox::bypass_monitor: BYPASS_DETECT dst_addr=192.0.2.1 dst_port=53 proto=udp \
         binary=/bin/dig binary_pid=9 ancestors=- action=\"reject\" reason=direct hint=use the proxy".into(),
        "[1780308003.250] [sandbox] [INFO ] [openshell_sandbox::proxy] CONNECT action=deny ancestors=- binary=/bin/nc binary_pid=4 \
         cmdline=- dst_host=c.example dst_port=22 engine=opa policy=- proxy_addr=10.200.0.1:3128 reason=no rule src_addr=10.200.0.2 src_port=5".into(),
    ];
    let expected = [
        "policy.decision deny /opt/my tools/curl 7 a.example 443 not in policy 'web'",
        "policy.decision allow /bin/curl 7 a.example 443 web",
        "policy.decision allow /bin/curl 7 a.example 443 web",
        "policy.decision deny b.example 80 it is private",
        "policy.decision allow a.example 443 web PUT is not allowed",
        "policy.decision deny /bin/dig 9 192.0.2.1 53 direct",
        "policy.decision deny /bin/nc 4 c.example 22 no rule",
    ];
    for format in ["openshell", "darkshell"] {
        assert_eq!(read(format, &log.join("\n"), FIELDS), expected);
    }
    assert_eq!(
        read("openshell", &log[2], &["policy.url"]),
        ["policy.decision http://a.example:443/x"]
    );
}

#[test]
fn a_cut_plain_line_is_not_complete() {
    let whole = plain(
        "",
        "/bin/curl",
        "-",
        &format!(r#"{ALLOW} connect_msg="CONNECT""#),
    );
    let looks_complete = crate::source::logs::LogFormat::named("openshell")
        .unwrap()
        .looks_complete;
    assert!(looks_complete(&whole));
    assert!((PROXY.len()..whole.len()).all(|len| !looks_complete(&whole[..len])));
}

proptest::proptest! {
    #![proptest_config(crate::seeded(500))]

    /// A line may be refused as forged, but it never gives another verdict, host or pid.
    #[test]
    fn a_value_that_imitates_a_field_changes_no_verdict(
        picks in proptest::collection::vec(proptest::collection::vec(0..8usize, 0..4), 2),
        shape in 0..4usize,
    ) {
        let connect = format!(r#"{ALLOW} connect_msg="CONNECT""#);
        let pieces = [ALLOW, DENY, &connect, "dst_host=b.example", "dst_port=1", "binary_pid=9", "cmdline=-", "ancestors=-"];
        let path = |picks: &[usize]| picks.iter().fold("/x".to_owned(), |path, pick| path + " " + pieces[*pick]);
        let (binary, cmdline) = (path(&picks[0]), path(&picks[1]));
        let denial = format!("{DENY}cannot check {binary}");
        let (message, verdict, action) = [
            ("CONNECT ", &*denial, "deny"),
            ("FORWARD ", &denial, "deny"),
            ("", &connect, "allow"),
            ("FORWARD ", ALLOW, "allow"),
        ][shape];
        let line = plain(message, &binary, &cmdline, verdict);
        let read = read("openshell", &line, &["policy.action", "net.host", "net.port", "policy.pid"]).concat();
        let right = format!("policy.decision {action} a.example 443");
        let is_refused = message == "FORWARD " && read.contains("imitates");
        proptest::prop_assert!(read == right || read == format!("{right} 7") || is_refused, "{read}: {line}");
    }
}
