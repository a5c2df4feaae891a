//! An agent that a user describes in a profile of their own.

use std::os::unix::fs::PermissionsExt;

use crate::harness::{Fixture, RunExt, stderr};

tests! {
    a_users_profile_marks_housekeeping_and_travels_with_the_trail,
    a_bad_profile_stops_the_run_before_its_command_starts,
}

const PROFILE: &str = "name = 'scout'
program = '^sh \\./scout$'
helpers = ['^cat ']
files = { own = ['/state$'], logins = ['scout-login'] }
";

fn write_config(fixture: &Fixture, profile: &str) {
    fixture.write(
        "config.toml",
        "version = 1\n[agents]\nprofiles = ['scout.toml']\n",
    );
    fixture.write("scout.toml", profile);
}

fn a_users_profile_marks_housekeeping_and_travels_with_the_trail(fixture: &Fixture) {
    write_config(fixture, PROFILE);
    fixture.write("scout-login", "secret");
    fixture.write("notes", "text");
    let script = "#!/bin/sh\necho > state; echo > other; cat notes; head scout-login\n";
    fixture.write("scout", script);
    std::fs::set_permissions(fixture.path("scout"), PermissionsExt::from_mode(0o755)).unwrap();
    for has_daemon in [false, true] {
        let _daemon = has_daemon.then(|| fixture.start_daemon(&[]));
        fixture
            .sandtrail(&["--config", "config.toml", "run", "--", "./scout"])
            .assert_success();

        // The readers are not given the config.
        let trail = fixture.latest_trail();
        let opens = trail.summaries("file.open", &["file.path", "cause.reason", "cause.owner"]);
        for expected in [
            "state harness scout",
            "other unexplained",
            "notes harness scout",
        ] {
            assert!(
                opens.iter().any(|open| open == expected),
                "{expected}: {opens:?}"
            );
        }
        let findings = trail.summaries("finding", &["finding.rule", "file.path"]);
        assert_eq!(findings, ["credential-read scout-login"]);
    }
}

fn a_bad_profile_stops_the_run_before_its_command_starts(fixture: &Fixture) {
    write_config(fixture, &PROFILE.replace("^cat ", "^(cat "));
    let mut run = fixture.sandtrail(&["--config", "config.toml", "run", "--", "touch", "started"]);
    let output = run.output().unwrap();
    let expected = "scout.toml: helpers: '^(cat ' is not a valid regular expression";
    assert!(stderr(&output).contains(expected), "{output:?}");
    assert_eq!(output.status.code(), Some(125));
    assert!(!std::fs::exists(fixture.path("started")).unwrap());
}
