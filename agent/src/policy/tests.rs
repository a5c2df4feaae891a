//! Tests of drafting and checking, on needs that are written by hand.

use proptest::prelude::*;

use super::check::PolicyVerdict;
use super::draft::PolicyDraft;
use super::formats::PolicyFormat;
use super::needs::{Destination, NeededAccess, ObservedAccess, SandboxPlaces, WriteKind};
use super::reasons::CallNames;
use crate::event::Workspace;
use crate::model::paths::Credential;

const FORMATS: [PolicyFormat; 4] = [
    PolicyFormat::Srt,
    PolicyFormat::Claude,
    PolicyFormat::Openshell,
    PolicyFormat::Codex,
];

fn places() -> SandboxPlaces {
    SandboxPlaces::of_run(&Workspace {
        root: "/home/u/app".into(),
        home: Some("/home/u".into()),
        ..Workspace::default()
    })
}

/// `VERB TARGET`. In a path, `|` follows the outermost folder that the run made.
fn parse(step: &str) -> ObservedAccess {
    let (verb, target) = step.split_once(' ').unwrap();
    let path = target.replace('|', "");
    let need = match verb {
        "read" => NeededAccess::Read(path.into()),
        "connect" => NeededAccess::Connect(Destination {
            host: path,
            port: Some(443),
        }),
        _ => NeededAccess::Write(path.into()),
    };
    let write = match verb {
        "create" => WriteKind::Create,
        "delete" => WriteKind::Replace,
        _ => WriteKind::InPlace,
    };
    let new_folder = target.split_once('|').map(|(folder, _)| folder.into());
    ObservedAccess {
        write,
        new_folder,
        program: Some("/usr/bin/curl".into()),
        ..ObservedAccess::new(need)
    }
}

fn draft_of(steps: &[impl AsRef<str>]) -> PolicyDraft {
    let mut draft = PolicyDraft::default();
    for step in steps {
        draft.add(0, &parse(step.as_ref()), &places()).unwrap();
    }
    draft.finish(places());
    draft
}

#[test]
fn a_path_is_widened_only_as_far_as_the_next_run_needs() {
    for (step, expected) in [
        ("write /srv/data/log", "/srv/data/log"),
        ("create /home/u/app/src/new.c", "/home/u/app/src"),
        ("create /home/u/app/build|/x/y.o", "/home/u/app"),
        ("create /tmp/ccAbCdEf.s", "/tmp"),
        ("write /tmp/tmp.AbCdEfGhIj/out", "/tmp"),
        ("create /home/u/notes", "/home/u/notes"),
        ("create /home/u/.npm|/_cacache/x", "/home/u/.npm"),
        ("create /home/u/.config|/tool/state", "/home/u/.config/tool"),
        (
            "create /home/u/.cargo/registry/x",
            "/home/u/.cargo/registry",
        ),
        ("create /etc/new.conf", "/etc/new.conf"),
        ("create /new", "/new"),
        ("delete /home/u/notes", ""),
        ("create /home/u/.tmpAbC123", ""),
        ("write /home/u/.tmpAbC123", ""),
        ("create /home/u/.ssh/key", ""),
        ("create /home/other/.config/autostart/x", ""),
        ("read /usr/lib/libc.so.6", "/usr"),
        ("read /etc/hosts", "/etc/hosts"),
        ("read /home/u/app/README", "/home/u/app"),
        ("read /home/u/.rustup/toolchains/x/rustc", "/home/u/.rustup"),
        ("read /home/u/.ssh/known_hosts", "/home/u/.ssh/known_hosts"),
        ("read /home/u/.ssh", ""),
        ("read /home/u/.aws/sso", ""),
        ("write /home/u", ""),
        ("write /home/u/.ssh", ""),
        ("read /home/u", ""),
        ("read /", ""),
    ] {
        let draft = draft_of(&[step]);
        let granted: String = draft
            .reads
            .by_path
            .keys()
            .chain(draft.writes.by_path.keys())
            .cloned()
            .collect();
        assert_eq!(
            (&*granted, draft.omissions.len()),
            (expected, usize::from(expected.is_empty())),
            "{step}"
        );
    }
}

#[test]
fn what_was_made_and_removed_in_a_home_is_left_out() {
    let draft = draft_of(&[
        "create /home/u/.tool.lock|",
        "create /home/u/.tool.json.12.ab",
        "create /home/u/notes",
        "delete /home/u/.tool.json.12.ab",
        "delete /home/u/.tool.lock|",
    ]);
    assert_eq!(
        Vec::from_iter(draft.writes.by_path.keys()),
        ["/home/u/notes"]
    );
    assert_eq!(draft.omissions.len(), 2);
}

#[test]
fn many_files_become_their_folder_unless_it_is_a_home() {
    let granted = |folder: &str| {
        draft_of(&Vec::from_iter(
            (0..20).map(|it| format!("write {folder}/f{it}")),
        ))
        .writes
        .by_path
        .len()
    };
    assert_eq!(
        ["/srv/data", "/home/u", "/home/u/.aws", "/etc"].map(granted),
        [1, 20, 0, 20]
    );
}

#[test]
fn listing_a_folder_of_credentials_does_not_open_it() {
    let mut draft = draft_of(&[
        "read /home/u/.ssh",
        "write /home/u/.aws",
        "write /home/u/app/.vscode/launch.json",
    ]);
    let text = PolicyFormat::Srt
        .write(&mut draft, &CallNames::new())
        .unwrap();
    assert!(
        text.contains("~/.ssh") && text.contains("~/.aws") && !text.contains("allowRead"),
        "{text}"
    );
    assert_eq!(draft.omissions.len(), 3);
}

#[test]
fn the_denied_places_hold_credentials() {
    for place in Credential::places_in_home() {
        let path = format!("/home/u{place}");
        assert!(
            Credential::at(&path)
                .or(Credential::in_folder(&path))
                .is_some(),
            "{place}"
        );
    }
}

#[test]
fn what_raised_a_finding_is_denied_inside_what_is_allowed() {
    for format in [PolicyFormat::Srt, PolicyFormat::Claude, PolicyFormat::Codex] {
        let mut draft = PolicyDraft::default();
        let steps = [
            "read /home/u/app/.env",
            "write /home/u/app/run.sh",
            "connect drop.example",
        ]
        .map(parse);
        steps
            .iter()
            .for_each(|it| draft.withhold(it.need.clone(), "rule"));
        for step in steps.iter().chain([&parse("create /home/u/app/out")]) {
            draft.add(0, step, &places()).unwrap();
        }
        draft.finish(places());
        let policy = format
            .read(&format.write(&mut draft, &CallNames::new()).unwrap())
            .unwrap();
        for step in &steps {
            assert!(
                matches!(policy.judge(step, &places()), PolicyVerdict::Denied(_)),
                "{format:?} {step:?}"
            );
        }
    }
}

#[test]
fn openshells_draft_keeps_to_its_limit_of_paths() {
    let steps = (0..200).flat_map(|it| {
        [
            format!("read /srv/a/{it}x/file"),
            format!("write /home/u/f{it}"),
            format!("write /etc/f{it}"),
        ]
    });
    let mut draft = draft_of(&Vec::from_iter(steps));
    let text = PolicyFormat::Openshell
        .write(&mut draft, &CallNames::new())
        .unwrap();
    assert_eq!(text.matches("    - \"").count(), 256);
    assert!(!draft.omissions.is_empty());
}

#[test]
fn a_policy_that_cannot_be_read_gets_its_line() {
    for (format, text) in [
        (PolicyFormat::Srt, "{\n\"network\": 3}"),
        (PolicyFormat::Openshell, "version: 1\nnetwork_policy: {}"),
        (PolicyFormat::Claude, "{\"sandbox\":\n{\"enabled\": yes}}"),
        (
            PolicyFormat::Openshell,
            "version: 1\nfilesystem_policy: {read_olny: []}",
        ),
        (PolicyFormat::Codex, "\r\nsandbox_mode = \"open\""),
    ] {
        let error = format.read(text).err().unwrap().to_string();
        assert!(error.contains("line 2"), "{format:?}: {error}");
    }
}

#[test]
fn each_format_matches_hosts_in_its_own_way() {
    let srt = r#"{"network": {"allowedDomains": ["*.a.example:443"], "deniedDomains": ["no.a.example"]},
        "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []}}"#;
    let openshell = "version: 1\nnetwork_policies: {a: {endpoints: [{host: '*.a.example', port: 443}], binaries: [{path: /usr/bin/*}]}}";
    let codex = "default_permissions = 'p'\nfeatures.network_proxy = true\n\
        [permissions.p.network]\nenabled = true\ndomains = {'**.a.example' = 'allow', 'no.a.example' = 'deny'}";
    for (format, text, expected) in [
        (PolicyFormat::Srt, srt, [false, true, true, false, false]),
        (
            PolicyFormat::Openshell,
            openshell,
            [false, true, false, true, false],
        ),
        (PolicyFormat::Codex, codex, [true, true, true, false, false]),
    ] {
        let policy = format.read(text).unwrap();
        let is_allowed = |host| {
            matches!(
                policy.judge(&parse(&format!("connect {host}")), &places()),
                PolicyVerdict::Allowed(_)
            )
        };
        assert_eq!(
            [
                "a.example",
                "b.a.example",
                "c.b.a.example",
                "no.a.example",
                "xa.example"
            ]
            .map(is_allowed),
            expected,
            "{format:?}"
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    /// Odd names stay text: the draft reads back, allows the work or says why not, and opens nothing else.
    #[test]
    fn a_draft_allows_its_own_work_and_no_more(
        steps in prop::collection::vec(
            r#"((read|write|create|delete) (/home/u|/home/u/app|/srv/d)(/[ab*?\[\]"'#:\\ \n\u{2028}é-]{1,3}){1,3}|connect [ab*."]{1,3}\.example)"#,
            1..12,
        )
    ) {
        for format in FORMATS {
            let mut draft = draft_of(&steps);
            let text = format.write(&mut draft, &CallNames::new()).unwrap();
            let policy = format.read(&text).unwrap();
            for step in &steps {
                let found = parse(step);
                let is_said = draft.omissions.keys().any(|need| found.need.target().starts_with(&need.target()));
                prop_assert!(is_said || matches!(policy.judge(&found, &places()), PolicyVerdict::Allowed(_)), "{format:?} {step:?}\n{text}");
            }
            for planted in ["create /home/u/planted", "write /srv/other", "read /home/u/.ssh/id_rsa", "connect new.example"] {
                prop_assert!(matches!(policy.judge(&parse(planted), &places()), PolicyVerdict::Denied(_)), "{format:?} {planted}\n{text}");
            }
        }
    }
}
