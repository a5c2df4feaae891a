//! `export` and `--export`, against real receivers where there are any.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::harness::agent::turn;
use crate::harness::http::{Listener, free_address};
use crate::harness::{Scene, SpawnExt, eventually, given, program, stderr, stdout, text};

tests! {
    every_ocsf_event_is_valid ["E2E_SIEM", "python3"],
    webhooks_verify_and_their_secret_stays_out_of_the_sandbox ["E2E_SIEM"],
    a_wrong_token_holds_the_cursor_and_a_bad_event_costs_only_itself ["E2E_SIEM"],
    otlp_goes_over_mutual_tls_with_gzip ["E2E_SIEM", "openssl"],
    rsyslog_gets_whole_messages_over_tcp_and_tls ["rsyslogd", "openssl"],
    nothing_is_missing_after_an_outage_and_a_kill ["rsyslogd"],
    a_wrong_target_is_named_before_the_command_starts,
}

const SECRET: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

fn peer(scene: &Scene) -> Command {
    scene.command([given("E2E_SIEM").join("bin/python"), program("siem.py")])
}

fn receiver(scene: &Scene) -> Listener {
    Listener::start(peer(scene).arg("listen").env("SECRET", SECRET))
}

fn received(scene: &Scene) -> Vec<Value> {
    scene
        .read("received")
        .lines()
        .filter_map(|line| line.parse().ok())
        .collect()
}

fn numbers(events: &[Value], field: &str) -> BTreeSet<String> {
    events.iter().map(|event| text(event, field)).collect()
}

fn has_all(scene: &Scene) -> bool {
    numbers(&received(scene), "metadata.sequence") == numbers(&scene.json(&["events"]), "seq")
}

pub fn make_certificate(scene: &Scene) {
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -keyout own.key -out own.pem \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    scene.command(["sh", "-c", make]).succeed();
}

/// It keeps only the messages whose header it has read as RFC 5424.
fn rsyslog(scene: &Scene, address: &str, is_tls: bool) -> Child {
    let [certificate, key, received] =
        ["own.pem", "own.key", "received"].map(|name| scene.path(name));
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
    scene.write("rsyslog.conf", &config);
    let server = scene
        .command([
            "rsyslogd",
            "-n",
            "-iNONE",
            "-f",
            &scene.path("rsyslog.conf"),
        ])
        .start();
    eventually("rsyslog to listen", || TcpStream::connect(address).is_ok());
    server
}

fn end(mut server: Child) {
    server.kill().unwrap();
    server.wait().unwrap();
}

fn every_ocsf_event_is_valid(scene: &Scene) {
    let network = "import socket as s\nl = s.create_server(('127.0.0.1', 0)); c = s.create_connection(l.getsockname()); l.accept()\n\
        u = s.socket(type=s.SOCK_DGRAM); u.sendto(bytes.fromhex('000101000001000000000000016100' '00010001'), ('127.0.0.1', 53))\n\
        s.socket(s.AF_UNIX).connect_ex('absent')";
    let command = format!(
        "mkdir d; echo > d/a; mv d/a d/b; ln -s b d/c; chmod 600 d/b; rm -r d; cat .netrc; python3 -c \"{network}\"; /absent"
    );
    scene.write(".netrc", "made up");
    let mut model = scene.model(&json!([turn(&[("bash", json!({"command": command}))])]));
    let upstream = std::mem::replace(&mut model.url, "http://127.0.0.1:9298".into());
    scene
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
        .succeed();
    assert!(has_all(scene));
    peer(scene).args(["validate", "received"]).succeed();
    let events = received(scene);
    assert_eq!(
        Vec::from_iter(numbers(&events, "class_uid")),
        ["0", "1001", "1007", "2004", "4001", "4003", "6003"]
    );
    let finding = events
        .iter()
        .find(|event| event["finding_info"]["title"] == "credential-read")
        .unwrap();
    let evidence = ["file.name", "actor.user.name", "api.request.uid"]
        .map(|field| text(&finding["evidences"][0], field));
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
        fields.map(|field| text(rename, field)),
        ["b", "call_mock0x0x0", "exact"]
    );
    let failures = stdout(
        &scene
            .sandtrail(&["export", "--to", "ocsf=-,types=net+dns,severity=low"])
            .succeed(),
    );
    assert!(
        failures.contains("absent")
            && failures
                .lines()
                .all(|line| line.contains(r#""severity_id":2"#)),
        "{failures}"
    );
}

fn webhooks_verify_and_their_secret_stays_out_of_the_sandbox(scene: &Scene) {
    let receiver = receiver(scene);
    let dead = format!("syslog=tcp://{}", free_address());
    let mut run = scene.run(
        &[
            "--export",
            &dead,
            "--export",
            &format!("webhook={}/Zq1path", receiver.url),
        ],
        "env > seen",
    );
    let said = stderr(&run.env("SANDTRAIL_WEBHOOK_SECRET", SECRET).succeed());
    assert!(
        said.contains("--resume --to syslog=") && !said.contains("Zq1path"),
        "{said}"
    );
    assert!(has_all(scene) && !scene.read("seen").contains(SECRET));
}

fn a_wrong_token_holds_the_cursor_and_a_bad_event_costs_only_itself(scene: &Scene) {
    let receiver = receiver(scene);
    scene
        .run(&[], "echo > a; echo > poi''son; echo > b")
        .succeed();
    let export = |token: &str| {
        scene.write("token", &format!("{token}\r\n"));
        scene.sandtrail(&[
            "export",
            "--resume",
            "--to",
            &format!("hec={},secret_file=token", receiver.url),
        ])
    };
    assert!(stderr(&export("wrong").exit_with(1)).contains("403") && received(scene).is_empty());
    assert!(stderr(&export(SECRET).exit_with(1)).contains("rejected 1 events"));
    assert!(stderr(&export(SECRET).succeed()).contains("all of it already"));
    assert_eq!(received(scene).len(), scene.json(&["events"]).len() - 1);
}

fn otlp_goes_over_mutual_tls_with_gzip(scene: &Scene) {
    make_certificate(scene);
    let receiver = receiver(scene);
    scene.run(&[], "true").succeed();
    let settings = [
        ("CERTIFICATE", "own.pem"),
        ("CLIENT_CERTIFICATE", "own.pem"),
        ("CLIENT_KEY", "own.key"),
        ("COMPRESSION", "gzip"),
    ];
    let mut export = scene.sandtrail(&["export", "--to", &format!("otlp={}", receiver.url)]);
    export
        .envs(settings.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)))
        .succeed();
    assert_eq!(received(scene), [json!({"has_start": true})]);
}

fn rsyslog_gets_whole_messages_over_tcp_and_tls(scene: &Scene) {
    make_certificate(scene);
    scene
        .run(
            &[],
            r#"/bin/echo "$(seq 9000)" "$(printf '\n9 <0>1 é')" $(seq 3000) > out"#,
        )
        .succeed();
    for scheme in ["tcp", "tls"] {
        let address = free_address();
        let server = rsyslog(scene, &address, scheme == "tls");
        scene
            .sandtrail(&[
                "export",
                "--to",
                &format!("syslog={scheme}://{address},ca_file=own.pem"),
            ])
            .succeed();
        eventually("every event", || has_all(scene));
        end(server);
        assert_eq!(
            scene.read("received").lines().count(),
            scene.json(&["events"]).len()
        );
        scene.write("received", "");
    }
}

fn nothing_is_missing_after_an_outage_and_a_kill(scene: &Scene) {
    let address = free_address();
    let options = [
        "--cgroup",
        "boxes/*",
        "--export",
        &format!("syslog=tcp://{address}"),
    ];
    let server = rsyslog(scene, &address, false);
    let mut daemon = scene.daemon(&options);
    scene.boxed("dune", "echo > a").succeed();
    eventually("the first events", || {
        has_all(scene) && received(scene).len() > 3
    });
    end(server);
    scene.boxed("dune", "echo > b").succeed();
    eventually("the complaint", || {
        stdout(&scene.sandtrail(&["status"]).output().unwrap()).contains("refused")
    });
    daemon.process.kill().unwrap();
    daemon.process.wait().unwrap();
    let server = rsyslog(scene, &address, false);
    let _daemon = scene.daemon(&options);
    eventually("the rest", || {
        has_all(scene) && scene.read("received").contains(&scene.path("b"))
    });
    end(server);
}

fn a_wrong_target_is_named_before_the_command_starts(scene: &Scene) {
    let cases = [
        ("kafka=x", "the kinds are otlp, ocsf"),
        ("ocsf=a,colour=red", "is no option"),
        ("ocsf=/absent/a", "cannot write /absent/a"),
        ("syslog=host:514", "tls:// or tcp://"),
        ("hec=http://127.0.0.1:1", "set SANDTRAIL_HEC_TOKEN"),
    ];
    for (target, complaint) in cases {
        let output = scene
            .run(&["--export", target], "echo > ran")
            .output()
            .unwrap();
        assert!(
            !output.status.success()
                && stderr(&output).contains(complaint)
                && scene.read("ran").is_empty(),
            "{output:?}"
        );
    }
}
