//! `export` and `--export`, against real receivers where there are any.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::harness::agent::turn;
use crate::harness::http::{ServerProcess, free_address};
use crate::harness::{
    Fixture, RunExt, env_path, field_text, stderr, stdout, test_program, wait_until,
};

tests! {
    every_ocsf_event_is_valid ["E2E_SIEM", "python3"],
    webhooks_verify_and_their_secret_stays_out_of_the_sandbox ["E2E_SIEM"],
    a_wrong_token_keeps_the_cursor_and_only_a_rejected_event_is_dropped ["E2E_SIEM"],
    otlp_goes_over_mutual_tls_with_gzip ["E2E_SIEM", "openssl"],
    rsyslog_gets_whole_messages_over_tcp_and_tls ["rsyslogd", "openssl"],
    nothing_is_missing_after_an_outage_and_a_kill ["rsyslogd"],
    an_invalid_target_is_reported_before_the_command_starts,
}

const SECRET: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

fn peer(fixture: &Fixture) -> Command {
    fixture.command([
        env_path("E2E_SIEM").join("bin/python"),
        test_program("siem.py"),
    ])
}

fn receiver(fixture: &Fixture) -> ServerProcess {
    ServerProcess::start(peer(fixture).arg("listen").env("SECRET", SECRET))
}

fn received(fixture: &Fixture) -> Vec<Value> {
    fixture
        .read("received")
        .lines()
        .filter_map(|line| line.parse().ok())
        .collect()
}

fn field_values(events: &[Value], field: &str) -> BTreeSet<String> {
    events
        .iter()
        .map(|event| field_text(event, field))
        .collect()
}

fn has_received_all(fixture: &Fixture) -> bool {
    field_values(&received(fixture), "metadata.sequence")
        == field_values(&fixture.query(&["events"]), "seq")
}

pub fn make_certificate(fixture: &Fixture) {
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj \
        /CN=own -keyout own.key -out own.pem \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    fixture.command(["sh", "-c", make]).assert_success();
}

/// It keeps only the messages whose header it has read as RFC 5424.
fn rsyslog(fixture: &Fixture, address: &str, is_tls: bool) -> Child {
    let [certificate, key, received] =
        ["own.pem", "own.key", "received"].map(|name| fixture.path(name));
    let (_, port) = address.split_once(':').unwrap();
    let files = format!(
        r#"global(defaultNetstreamDriverCAFile="{certificate}" defaultNetstreamDriverCertFile="{certificate}" defaultNetstreamDriverKeyFile="{key}")"#
    );
    let (files, driver) = if is_tls {
        (
            &*files,
            r#"streamDriver.name="ossl" streamDriver.mode="1" streamDriver.authMode="anon""#,
        )
    } else {
        ("", "")
    };
    let config = format!(
        r#"{files} module(load="imtcp") input(type="imtcp" address="127.0.0.1" port="{port}" {driver})
        template(name="bare" type="string" string="%msg%\n")
        if $protocol-version == "1" and $app-name == "sandtrail" then action(type="omfile" file="{received}" template="bare")"#
    );
    fixture.write("rsyslog.conf", &config);
    let server = fixture
        .command([
            "rsyslogd",
            "-n",
            "-iNONE",
            "-f",
            &fixture.path("rsyslog.conf"),
        ])
        .spawn_piped();
    wait_until("rsyslog to listen", || TcpStream::connect(address).is_ok());
    server
}

fn kill_server(mut server: Child) {
    server.kill().unwrap();
    server.wait().unwrap();
}

fn every_ocsf_event_is_valid(fixture: &Fixture) {
    let network = "import socket as s\nl = s.create_server(('127.0.0.1', 0)); \
        c = s.create_connection(l.getsockname()); l.accept()\n\
        u = s.socket(type=s.SOCK_DGRAM); \
        u.sendto(bytes.fromhex('000101000001000000000000016100' '00010001'), ('127.0.0.1', 53))\n\
        s.socket(s.AF_UNIX).connect_ex('absent')";
    let command = format!(
        "mkdir d; echo > d/a; mv d/a d/b; ln -s b d/c; chmod 600 d/b; rm -r d; cat .netrc; \
         python3 -c \"{network}\"; /absent"
    );
    fixture.write(".netrc", "made up");
    let mut model = fixture.start_model(&json!([turn(&[("bash", json!({"command": command}))])]));
    let upstream = std::mem::replace(&mut model.url, "http://127.0.0.1:9298".into());
    fixture
        .run_agent(
            &[
                "--listen",
                "9298",
                "--upstream",
                &upstream,
                "--export",
                "ocsf=received",
            ],
            "plain",
            &model,
        )
        .assert_success();
    assert!(has_received_all(fixture));
    peer(fixture)
        .args(["validate", "received"])
        .assert_success();
    let events = received(fixture);
    assert_eq!(
        Vec::from_iter(field_values(&events, "class_uid")),
        ["0", "1001", "1007", "2004", "4001", "4003", "6003"]
    );
    let finding = events
        .iter()
        .find(|event| event["finding_info"]["title"] == "credential-read")
        .unwrap();
    let evidence = ["file.name", "actor.user.name", "api.request.uid"]
        .map(|field| field_text(&finding["evidences"][0], field));
    assert_eq!(evidence, [".netrc", "root", "call_mock0x0x0"]);
    let rename = events
        .iter()
        .find(|event| event["type_uid"] == 100_105)
        .unwrap();
    let fields = [
        "file_result.name",
        "metadata.correlation_uid",
        "unmapped.sandtrail.cause.certainty",
    ];
    assert_eq!(
        fields.map(|field| field_text(rename, field)),
        ["b", "call_mock0x0x0", "exact"]
    );
    let failures = stdout(
        &fixture
            .sandtrail(&["export", "--to", "ocsf=-,types=net+dns,severity=low"])
            .assert_success(),
    );
    assert!(
        failures.contains("absent")
            && failures
                .lines()
                .all(|line| line.contains(r#""severity_id":2"#)),
        "{failures}"
    );
}

fn webhooks_verify_and_their_secret_stays_out_of_the_sandbox(fixture: &Fixture) {
    let receiver = receiver(fixture);
    let dead = format!("syslog=tcp://{}", free_address());
    let mut run = fixture.run_script(
        &[
            "--export",
            &dead,
            "--export",
            &format!("webhook={}/Zq1path", receiver.url),
        ],
        "env > seen",
    );
    let messages = stderr(&run.env("SANDTRAIL_WEBHOOK_SECRET", SECRET).assert_success());
    assert!(
        messages.contains("--resume --to syslog=") && !messages.contains("Zq1path"),
        "{messages}"
    );
    assert!(has_received_all(fixture) && !fixture.read("seen").contains(SECRET));
}

fn a_wrong_token_keeps_the_cursor_and_only_a_rejected_event_is_dropped(fixture: &Fixture) {
    let receiver = receiver(fixture);
    fixture
        .run_script(&[], "echo > a; echo > poi''son; echo > b")
        .assert_success();
    let export = |token: &str| {
        fixture.write("token", &format!("{token}\r\n"));
        fixture.sandtrail(&[
            "export",
            "--resume",
            "--to",
            &format!("hec={},secret_file=token", receiver.url),
        ])
    };
    assert!(
        stderr(&export("wrong").assert_exit_code(1)).contains("403")
            && received(fixture).is_empty()
    );
    assert!(stderr(&export(SECRET).assert_exit_code(1)).contains("rejected 1 events"));
    assert!(stderr(&export(SECRET).assert_success()).contains("all of it already"));
    assert_eq!(
        received(fixture).len(),
        fixture.query(&["events"]).len() - 1
    );
}

fn otlp_goes_over_mutual_tls_with_gzip(fixture: &Fixture) {
    make_certificate(fixture);
    let receiver = receiver(fixture);
    fixture.run_script(&[], "true").assert_success();
    let settings = [
        ("CERTIFICATE", "own.pem"),
        ("CLIENT_CERTIFICATE", "own.pem"),
        ("CLIENT_KEY", "own.key"),
        ("COMPRESSION", "gzip"),
    ];
    let mut export = fixture.sandtrail(&["export", "--to", &format!("otlp={}", receiver.url)]);
    export
        .envs(settings.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)))
        .assert_success();
    assert_eq!(received(fixture), [json!({"has_start": true})]);
}

fn rsyslog_gets_whole_messages_over_tcp_and_tls(fixture: &Fixture) {
    make_certificate(fixture);
    fixture
        .run_script(
            &[],
            r#"/bin/echo "$(seq 9000)" "$(printf '\n9 <0>1 é')" $(seq 3000) > out"#,
        )
        .assert_success();
    for scheme in ["tcp", "tls"] {
        let address = free_address();
        let server = rsyslog(fixture, &address, scheme == "tls");
        fixture
            .sandtrail(&[
                "export",
                "--to",
                &format!("syslog={scheme}://{address},ca_file=own.pem"),
            ])
            .assert_success();
        wait_until("every event", || has_received_all(fixture));
        kill_server(server);
        assert_eq!(
            fixture.read("received").lines().count(),
            fixture.query(&["events"]).len()
        );
        fixture.write("received", "");
    }
}

fn nothing_is_missing_after_an_outage_and_a_kill(fixture: &Fixture) {
    let address = free_address();
    let options = [
        "--cgroup",
        "boxes/*",
        "--export",
        &format!("syslog=tcp://{address}"),
    ];
    let server = rsyslog(fixture, &address, false);
    let mut daemon = fixture.start_daemon(&options);
    fixture.sandbox_shell("dune", "echo > a").assert_success();
    wait_until("the first events", || {
        has_received_all(fixture) && received(fixture).len() > 3
    });
    kill_server(server);
    fixture.sandbox_shell("dune", "echo > b").assert_success();
    wait_until("the complaint", || {
        stdout(&fixture.sandtrail(&["status"]).output().unwrap()).contains("refused")
    });
    daemon.process.kill().unwrap();
    daemon.process.wait().unwrap();
    let server = rsyslog(fixture, &address, false);
    let _daemon = fixture.start_daemon(&options);
    wait_until("the rest", || {
        has_received_all(fixture) && fixture.read("received").contains(&fixture.path("b"))
    });
    kill_server(server);
}

fn an_invalid_target_is_reported_before_the_command_starts(fixture: &Fixture) {
    let cases = [
        ("kafka=x", "the kinds are otlp, ocsf"),
        ("ocsf=a,colour=red", "is no option"),
        ("ocsf=/absent/a", "cannot write /absent/a"),
        ("syslog=host:514", "tls:// or tcp://"),
        ("hec=http://127.0.0.1:1", "set SANDTRAIL_HEC_TOKEN"),
    ];
    for (target, error_text) in cases {
        let output = fixture
            .run_script(&["--export", target], "echo > ran")
            .output()
            .unwrap();
        assert!(
            !output.status.success()
                && stderr(&output).contains(error_text)
                && fixture.read("ran").is_empty(),
            "{output:?}"
        );
    }
}
