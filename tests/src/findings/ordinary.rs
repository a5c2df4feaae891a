//! Ordinary work, by the real tools. Packages come from a registry on loopback.

use std::io::Write;

use serde_json::json;

use crate::harness::{PATH, Scene, SpawnExt, given, http, stdout, text};

pub struct Work {
    pub name: &'static str,
    /// Before the recording, in the home folder. It leaves the project in `project`, and packages in `served`.
    prepare: &'static str,
    calls: &'static [&'static str],
}

pub const GIT: Work = Work {
    name: "git",
    prepare: "git config --global user.name a; git config --global user.email a@example.com
        git init -q origin; cd origin; echo a > a; echo A= > .env.example; git add .; git commit -qm a",
    calls: &[
        "git clone -q ../origin r",
        "cd r; git switch -qc b; sed -i s/a/b/ a; git commit -qam b; git push -qu origin b; git gc -q",
    ],
};
pub const C: Work = Work {
    name: "C",
    prepare: "cd project; for n in 1 2 3; do echo \"#include <stdio.h>\nint f$n(void) { return 0; }\" > f$n.c; done
        echo 'int main(void) { return 0; }' > app.c; printf 'app: app.o libf.a\\nlibf.a: f1.o f2.o f3.o\\n\\tar rcs $@ $^\\n' > Makefile",
    calls: &["make -sj2", "./app"],
};
pub const CARGO: Work = Work {
    name: "cargo",
    prepare: "cd project; cargo init -q --vcs none; echo 'fn main() {}' > build.rs",
    calls: &["cargo build -q --offline", "cargo test -q --offline"],
};
pub const NPM: Work = Work {
    name: "npm",
    prepare: r#"mkdir package; echo '#!/usr/bin/env node' > package/cli.js; echo fund=false > .npmrc
        echo '{"name":"tool","version":"1.0.0","bin":"cli.js","scripts":{"postinstall":"node cli.js"}}' > package/package.json
        tar czf served/tool.tgz package; echo '{"scripts":{"test":"tool"}}' > project/package.json"#,
    calls: &[
        "npm install --silent --no-audit --no-update-notifier $URL/tool.tgz",
        "npm test --silent --no-update-notifier",
    ],
};
pub const PIP: Work = Work {
    name: "pip",
    prepare: r#"echo 'def main(): pass' > tool.py; mkdir tool-1.dist-info; cd tool-1.dist-info; touch RECORD ../.netrc
        printf 'Metadata-Version: 2.1\nName: tool\nVersion: 1\n' > METADATA; printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > WHEEL
        printf '[console_scripts]\ntool = tool:main\n' > entry_points.txt; cd ..
        python3 -m zipfile -c served/tool-1-py3-none-any.whl tool.py tool-1.dist-info"#,
    calls: &[
        "$PYTHON -m venv .venv",
        ".venv/bin/pip install -q --disable-pip-version-check $URL/tool-1-py3-none-any.whl",
        ".venv/bin/tool",
    ],
};
pub const ALL: [Work; 5] = [GIT, C, CARGO, NPM, PIP];

impl Work {
    /// Does it twice, in two fresh homes. Returns the findings of the first, and what the second has that is new.
    pub fn outcome(&self) -> (Vec<String>, String) {
        let scenes = [Scene::new(), Scene::new()];
        let baseline = scenes[0].path("baseline.toml");
        self.record(&scenes[0], &[]);
        scenes[0]
            .sandtrail(&["baseline", "-o", &baseline])
            .succeed();
        self.record(&scenes[1], &["--baseline", &baseline]);
        let diff = scenes[1]
            .sandtrail(&["diff", "--baseline", &baseline])
            .output()
            .unwrap();
        let live = scenes[1]
            .json(&["findings"])
            .into_iter()
            .filter(|it| text(it, "finding.rule").contains("baseline"));
        let news = stdout(&diff) + &live.map(|it| format!("{it}\n")).collect::<String>();
        assert_eq!(diff.status.success(), stdout(&diff).is_empty(), "{diff:?}");
        (
            super::brief(&scenes[0].json(&["findings"])),
            if news.is_empty() {
                news
            } else {
                news + &scenes[0].read("baseline.toml")
            },
        )
    }

    fn record(&self, scene: &Scene, options: &[&str]) {
        let served = scene.work.join("served");
        let path = format!("{}:{PATH}", given("E2E_TOOLCHAIN").display());
        let url = http::serve(move |request, client| {
            let body = std::fs::read(served.join(&request.head.split(' ').nth(1).unwrap()[1..]))
                .unwrap_or_default();
            write!(
                client,
                "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n",
                body.len()
            )
            .unwrap();
            client.write_all(&body).unwrap();
        });
        scene
            .command([
                "sh",
                "-ec",
                &format!("mkdir project served; {}", self.prepare),
            ])
            .env("PATH", &path)
            .succeed();
        let mut run = scene.session(options, &json!(self.calls));
        run.env("URL", url)
            .env("PATH", path)
            .env("PYTHON", given("E2E_MCP").join("bin/python"));
        run.current_dir(scene.work.join("project")).succeed();
    }
}
