//! Whatever the calls do: the list is exact, the patch reproduces the tree, and `undo` restores it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::tree::Tree;
use super::{COMMIT, FILES, UNCOMMITTED};
use crate::harness::{Fixture, RunExt, SAMPLES, env_path, field_text, stderr};

tests! {
    everyday_and_awkward_work ["git", "python3"],
    the_sample_workloads ["SANDTRAIL_SAMPLES", "git", "perl", "python3"],
    random_sequences ["git"],
}

/// How many changes there were, and how many of them a run without a snapshot missed or made up.
#[derive(Default)]
struct Tally {
    changes: usize,
    missed: Vec<PathBuf>,
    extra: usize,
}

impl Tally {
    fn check(&mut self, setup: &str, calls: &[&str]) {
        let fixture = Fixture::new();
        let what = format!("{calls:?}");
        fixture.shell(&["set +e", setup, "cp -a . ../before"]);
        let before = Tree::of(&fixture.work_dir);
        fixture.record_calls(&["--snapshot"], calls);
        let after = Tree::of(&fixture.work_dir);
        assert_eq!(listed(&fixture), truth(&before, &after), "{what}");

        fixture.shell(&["$SANDTRAIL changes --patch > ../patch; cd ../before; test ! -s ../patch || git apply ../patch"]);
        let patched = Tree::of(&fixture.work_dir.with_file_name("before"));
        patched
            .as_git_sees_it()
            .assert_same(&after.as_git_sees_it(), &format!("the patch of {what}"));
        fixture.sandtrail(&["undo", "--yes"]).assert_success();
        Tree::of(&fixture.work_dir).assert_same(&before, &format!("the undo of {what}"));
        if !before.differences(&after).is_empty() {
            fixture
                .sandtrail(&["undo", "--redo", "--yes"])
                .assert_success();
            Tree::of(&fixture.work_dir).assert_same(&after, &format!("the redo of {what}"));
        }
        self.count_without_snapshot(setup, calls);
    }

    fn count_without_snapshot(&mut self, setup: &str, calls: &[&str]) {
        let fixture = Fixture::new();
        fixture.shell(&["set +e", setup, "true"]);
        let before = Tree::of(&fixture.work_dir);
        fixture.record_calls(&[], calls);
        let mut truth = truth(&before, &Tree::of(&fixture.work_dir));
        self.changes += truth.len();
        for (path, change) in listed(&fixture) {
            // Without contents, a file that was rewritten as it was cannot be told from one that changed.
            assert_eq!(
                change,
                truth.get(&path).unwrap_or(&"modified".into()).as_str(),
                "{path:?} in {calls:?}"
            );
            self.extra += usize::from(truth.remove(&path).is_none());
        }
        self.missed.extend(truth.into_keys());
    }

    fn conclude(self, name: &str) {
        let Tally {
            changes,
            missed,
            extra,
        } = self;
        println!(
            "{name}: of {changes} changes, {} were missed without a snapshot, and {extra} added",
            missed.len()
        );
        assert!(changes > 0 && missed.is_empty(), "{missed:?}");
    }
}

/// The rows of `changes` in the working folder, with a rename as a deletion and a creation.
fn listed(fixture: &Fixture) -> BTreeMap<PathBuf, String> {
    let mut changes = BTreeMap::new();
    for row in fixture.query(&["changes"]) {
        let mut add = |field: &str, change: &str| {
            if let Ok(path) = Path::new(&field_text(&row, field)).strip_prefix(&fixture.work_dir) {
                assert_eq!(
                    changes.insert(path.to_owned(), change.to_owned()),
                    None,
                    "{row}"
                );
            }
        };
        if row["change"] == "renamed" {
            add("from", "deleted");
            add("path", "created");
        } else {
            add("path", &field_text(&row, "change"));
        }
    }
    changes
}

fn truth(before: &Tree, after: &Tree) -> BTreeMap<PathBuf, String> {
    let (before, after) = (before.files(), after.files());
    let with_change = |path: PathBuf| {
        let change = match (before.0.get(&path), after.0.get(&path)) {
            (None, _) => "created",
            (_, None) => "deleted",
            _ => "modified",
        };
        (path, change.to_owned())
    };
    before
        .differences(&after)
        .into_iter()
        .map(with_change)
        .collect()
}

fn everyday_and_awkward_work(_: &Fixture) {
    let repository = [FILES, COMMIT, UNCOMMITTED].join("\n");
    let linked = [FILES, "ln README.md twin; ln -s docs manual; chmod 500 src/util; head -c 3000000 /dev/urandom > blob"].join("\n");
    let swap = "python3 -c 'import ctypes; assert ctypes.CDLL(None).renameat2(-100, b\"src\", -100, b\"docs\", 2) == 0'";
    let mapped = "python3 -c 'import mmap; f = open(\"README.md\", \"r+b\"); mmap.mmap(f.fileno(), 0)[0] = 82'";
    let cases: &[(&str, &[&str])] = &[
        (
            &repository,
            &["mv src lib", "git clean -fdxq", "git reset -q --hard"],
        ),
        (
            &repository,
            &["git stash -q", "git stash pop -q", ": >> README.md"],
        ),
        (
            &repository,
            &[
                "git add -A; git commit -qm second; git gc -q",
                "git checkout -qb other HEAD~1",
            ],
        ),
        (&repository, &["rm -rf .git src", "git init -q"]),
        (
            &linked,
            &["echo more >> twin", "echo new > manual/new.md", "rm -r src"],
        ),
        (
            &linked,
            &[
                "printf x | dd of=blob bs=1 seek=99 conv=notrunc 2>&1",
                "rm manual; mkdir manual; mv docs manual/docs",
            ],
        ),
        (FILES, &["ln README.md hard", "ln src/a.py t; rm t"]),
        (
            FILES,
            &[swap, mapped, "ln src/guide.md t; echo more >> t; rm t"],
        ),
        (
            FILES,
            &[
                "rm -r docs README.md; echo file > docs; mkdir README.md; ln -s ../docs README.md/link",
            ],
        ),
        (
            FILES,
            &[
                "printf 'a\\r\\nb' > 'two words'; : > \"$(printf 'line\\nbreak \"é\"')\"; chmod 755 src/a.py; chmod 600 src/b.py",
            ],
        ),
        (
            FILES,
            &["cp -p README.md kept; echo README > README.md; touch -r kept README.md; rm kept"],
        ),
        (
            FILES,
            &["mv src/a.py ../away; mv docs ../elsewhere; echo new > ../new; mv ../new src/b.py"],
        ),
        (
            FILES,
            &["cd ..; mv work old; mkdir work; mv old/src work; rm -r old"],
        ),
    ];
    let mut tally = Tally::default();
    for (setup, calls) in cases {
        tally.check(setup, calls);
    }
    tally.conclude("own cases");
}

fn the_sample_workloads(_: &Fixture) {
    let mut tally = Tally::default();
    for line in std::fs::read_to_string(env_path(SAMPLES).join("cases/changes.jsonl"))
        .unwrap()
        .lines()
    {
        let case: Value = line.parse().unwrap();
        let calls: Vec<_> = case["calls"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it.as_str().unwrap())
            .collect();
        tally.check(case["setup"].as_str().unwrap(), &calls);
    }
    tally.conclude("samples");
}

/// Few names make the operations collide. Those that cannot be done just fail.
fn random_call(random: &mut fastrand::Rng, number: usize) -> String {
    const PATHS: [&str; 14] = [
        "README.md",
        "src",
        "src/a.py",
        "src/b.py",
        "src/util",
        "src/util/u.py",
        "docs",
        "docs/guide.md",
        "lib",
        "lib/a.py",
        "lib/util",
        "docs/src",
        "x",
        "x/x",
    ];
    let mut script = String::new();
    for step in 0..random.usize(1..6) {
        let [a, b] = [(); 2].map(|()| PATHS[random.usize(..PATHS.len())]);
        let text = format!("{number}.{step}");
        script += &match random.u8(..15) {
            0 => format!("echo {text} > {a}"),
            1 => format!("echo {text} >> {a}"),
            2 => format!("rm -f {a}"),
            3 => format!("rm -rf {a}"),
            4..=6 => format!("mv -T {a} {b}"),
            7 => format!("mkdir -p {a}"),
            8 => format!("ln -fT {a} {b}"),
            9 => format!("ln -sfT {} {b}", a.rsplit('/').next().unwrap()),
            10 => format!("chmod {} {a}", ["700", "755"][random.usize(..2)]),
            11 => format!("cp -RPT {a} .copy && mv -T .copy {b}"),
            12 => format!("echo {text} > .new && mv -T .new {a}"),
            13 => format!("sed -i s/1/{text}/ {a}"),
            _ => format!("true >> {a}"),
        };
        script += "; ";
    }
    format!("exec 2> /dev/null; {script}true")
}

/// `E2E_SEEDS=200` tries more.
fn random_sequences(_: &Fixture) {
    let mut tally = Tally::default();
    for seed in 0..std::env::var("E2E_SEEDS").map_or(12, |it| it.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let calls: Vec<_> = (0..8)
            .map(|number| random_call(&mut random, number))
            .collect();
        let calls: Vec<_> = calls.iter().map(String::as_str).collect();
        tally.check(FILES, &calls);
        check_undo_from(&calls, random.usize(1..calls.len()));
    }
    tally.conclude("random sequences");
}

/// Undoing the later calls gives what the earlier ones give alone, except where the plan says not.
fn check_undo_from(calls: &[&str], kept: usize) {
    let [expected, fixture] = [(); 2].map(|()| Fixture::new());
    expected.shell(&[&["set +e", FILES], &calls[..kept]].concat());
    fixture.shell(&[FILES]);
    let mut steps = json!(calls);
    steps.as_array_mut().unwrap().insert(kept, json!(0.2));
    fixture
        .mcp_session(&["--snapshot"], &steps)
        .assert_success();
    let first = field_text(&fixture.query(&["calls"])[kept], "call");
    let plan = fixture
        .sandtrail(&["undo", "--from", &first, "--yes", "--json"])
        .output()
        .unwrap();
    let steps = String::from_utf8_lossy(&plan.stdout);
    assert!(
        plan.status.success(),
        "{calls:?} from {first}: {steps}{}",
        stderr(&plan)
    );
    let mut differences = Tree::of(&fixture.work_dir)
        .files()
        .differences(&Tree::of(&expected.work_dir).files());
    for step in steps.lines().map(|line| line.parse::<Value>().unwrap()) {
        if step["reason"].is_string() {
            differences.retain(|path| {
                !fixture
                    .work_dir
                    .join(path)
                    .starts_with(field_text(&step, "path"))
            });
        }
    }
    assert!(
        differences.is_empty(),
        "{differences:?} after {calls:?} from {first}: {steps}"
    );
}
