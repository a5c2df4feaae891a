//! `--file-bodies`: keeping only the size of what calls write.

use serde_json::json;

use crate::harness::{Fixture, RunExt, field_text};

tests! {
    bodies_are_left_out_of_the_trail_or_of_exports,
}

fn bodies_are_left_out_of_the_trail_or_of_exports(fixture: &Fixture) {
    let steps =
        json!([{"path": "a", "content": "private words"}, "cat > b <<'END'\nprivate words\nEND"]);
    fixture.write("omit.toml", "version = 1\n[privacy]\nfile_bodies = 'omit'");
    let choices: [(&[&str], _); 4] = [
        (&[], [true, true]),
        (&["--file-bodies", "omit-from-exports"], [true, false]),
        (&["--file-bodies", "omit"], [false, false]),
        (&["--config", "omit.toml"], [false, false]),
    ];
    for (options, expected) in choices {
        fixture.write("sent", "");
        let options = [options, &["--export", "ocsf=sent"]].concat();
        fixture.mcp_session(&options, &steps).assert_success();
        let trail = std::fs::read(field_text(&fixture.query(&["sandboxes"])[0], "trail")).unwrap();
        let texts = [
            String::from_utf8_lossy(&trail).into_owned(),
            fixture.read("sent"),
        ];
        assert_eq!(
            texts.each_ref().map(|it| it.contains("private words")),
            expected,
            "{options:?}"
        );
        assert_eq!(texts.map(|it| !it.contains("[13 bytes]")), expected);
        // Matching has still seen the whole command.
        assert_eq!(
            fixture.query(&["why", "b"]).pop().unwrap()["event"]["cause"]["certainty"],
            "exact"
        );
    }
}
