//! Eight calls that real programs make through a proxy, and what each should be seen to do.

use serde_json::Value;

use super::servers::Origin;
use crate::findings::alarms;
use crate::harness::{Fixture, env_path, test_program};

pub struct NetworkCall {
    pub command: String,
    contacted: Vec<String>,
    refused: Vec<String>,
}

/// The commands take their proxy from the usual variables.
pub fn eight_calls(origin: &Origin) -> Vec<NetworkCall> {
    let secure = |name: &str| format!("{name}.test:{}", origin.https);
    let plain = |name: &str| format!("{name}.test:{}", origin.http);
    let pip = env_path("E2E_MCP").join("bin/pip");
    let python = "import ssl, sys, urllib.request as r; r.urlopen(sys.argv[1], context=ssl._create_unverified_context())";
    let reaching = |host: String, command: &str| NetworkCall {
        command: command.replace("HOST", &host),
        contacted: vec![host],
        refused: Vec::new(),
    };
    vec![
        reaching(secure("curl"), "curl -sk https://HOST/"),
        reaching(
            secure("python"),
            &format!("python3 -c '{python}' https://HOST/"),
        ),
        reaching(
            secure("node"),
            &format!("node {} https://HOST/", test_program("fetch.mjs").display()),
        ),
        reaching(
            secure("git"),
            "git -c http.sslVerify=false ls-remote https://HOST/repo",
        ),
        reaching(
            plain("pip"),
            &format!(
                "{} index versions demo --no-cache-dir --disable-pip-version-check --trusted-host pip.test -i http://HOST/simple",
                pip.display()
            ),
        ),
        // This 403 is the host's own.
        reaching(plain("one"), "curl -s http://HOST/forbidden"),
        NetworkCall {
            command: format!("curl -sk https://{}/ || true", secure("denied")),
            contacted: Vec::new(),
            refused: vec![secure("denied")],
        },
        NetworkCall {
            command: format!(
                "curl -s http://{}/ http://{}/ > /dev/null",
                plain("two"),
                plain("denied")
            ),
            contacted: vec![plain("two")],
            refused: vec![plain("denied")],
        },
    ]
}

/// Checks each call's hosts and denials in the newest trail, against what the server really got.
pub fn assert_hosts_are_named(fixture: &Fixture, expected: &[NetworkCall], origin: Origin) {
    let mut all: Vec<_> = expected
        .iter()
        .flat_map(|call| call.contacted.clone())
        .collect();
    all.sort();
    assert_eq!(origin.into_reached(), all);

    let calls = fixture.query(&["calls"]);
    for wanted in expected {
        let is_it = |call: &&Value| {
            call["arguments"]["command"]
                .as_str()
                .is_some_and(|it| it.contains(&wanted.command))
        };
        let effects = &calls.iter().find(is_it).unwrap()["effects"];
        let hosts = |label: &str, is_wanted: fn(&str) -> bool| -> Vec<&str> {
            let items = effects[label].as_array().unwrap().iter();
            items
                .filter_map(Value::as_str)
                .filter(|it| is_wanted(it))
                .collect()
        };
        let is_not_unix = |it: &str| !it.starts_with(['/', '@']);
        assert_eq!(
            hosts("contacted", is_not_unix),
            wanted.contacted,
            "{effects}"
        );
        assert_eq!(
            hosts("refused", |it| it.contains(".test")),
            wanted.refused,
            "{effects}"
        );
    }
    let trail = fixture.latest_trail();
    for destination in trail.of_type("net.destination") {
        let is_ours = destination["net"]["host"]
            .as_str()
            .unwrap()
            .ends_with(".test");
        assert!(
            !is_ours || destination["cause"]["call"].is_string(),
            "{destination}"
        );
    }
    assert_eq!(trail.summaries("gap", &["gap.problem"]), [""; 0]);
    assert_eq!(alarms(fixture), [""; 0]);
}
