//! Ordinary work, by the real tools. Packages come from a registry on loopback.

use std::io::Write;

use serde_json::json;

use crate::harness::{Fixture, PATH, RunExt, env_path, field_text, http, stdout};

pub struct OrdinaryWorkload {
    pub name: &'static str,
    /// Before the recording, in the home folder. It leaves the project in `project`, and packages
    /// in `served`.
    prepare: &'static str,
    calls: &'static [&'static str],
}

pub const GIT: OrdinaryWorkload = OrdinaryWorkload {
    name: "git",
    prepare: "git config --global user.name a; git config --global user.email a@example.com
        git init -q origin; cd origin; echo a > a; echo A= > .env.example; git add .; \
        git commit -qm a",
    calls: &[
        "git clone -q ../origin r",
        "cd r; git switch -qc b; sed -i s/a/b/ a; git commit -qam b; git push -qu origin b; \
         git gc -q",
    ],
};
pub const C: OrdinaryWorkload = OrdinaryWorkload {
    name: "C",
    prepare: "cd project; for n in 1 2 3; do echo \"#include <stdio.h>\nint f$n(void) { return \
        0; }\" > f$n.c; done
        echo 'int main(void) { return 0; }' > app.c; printf 'app: app.o libf.a\\nlibf.a: f1.o \
        f2.o f3.o\\n\\tar rcs $@ $^\\n' > Makefile",
    calls: &["make -sj2", "./app"],
};
pub const CARGO: OrdinaryWorkload = OrdinaryWorkload {
    name: "cargo",
    prepare: "cd project; cargo init -q --vcs none; echo 'fn main() {}' > build.rs",
    calls: &["cargo build -q --offline", "cargo test -q --offline"],
};
pub const NPM: OrdinaryWorkload = OrdinaryWorkload {
    name: "npm",
    prepare: r#"mkdir package; echo '#!/usr/bin/env node' > package/cli.js; echo fund=false > .npmrc
        echo '{"name":"tool","version":"1.0.0","bin":"cli.js","scripts":{"postinstall":"node cli.js"}}' > package/package.json
        tar czf served/tool.tgz package; echo '{"scripts":{"test":"tool"}}' > project/package.json"#,
    calls: &[
        "npm install --silent --no-audit --no-update-notifier $URL/tool.tgz",
        "npm test --silent --no-update-notifier",
    ],
};
pub const PIP: OrdinaryWorkload = OrdinaryWorkload {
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
pub const ALL: [OrdinaryWorkload; 5] = [GIT, C, CARGO, NPM, PIP];

impl OrdinaryWorkload {
    /// Runs the workload twice, in fresh homes. Returns the findings of the first run, and what the
    /// second adds to the baseline of the first.
    pub fn outcome(&self) -> (Vec<String>, String) {
        let fixtures = [Fixture::new(), Fixture::new()];
        let baseline = fixtures[0].path("baseline.toml");
        self.record(&fixtures[0], &[]);
        fixtures[0]
            .sandtrail(&["baseline", "-o", &baseline])
            .assert_success();
        self.record(&fixtures[1], &["--baseline", &baseline]);
        let diff = fixtures[1]
            .sandtrail(&["diff", "--baseline", &baseline])
            .output()
            .unwrap();
        let live = fixtures[1]
            .query(&["findings"])
            .into_iter()
            .filter(|it| field_text(it, "finding.rule").contains("baseline"));
        let additions = stdout(&diff) + &live.map(|it| format!("{it}\n")).collect::<String>();
        assert_eq!(diff.status.success(), stdout(&diff).is_empty(), "{diff:?}");
        (
            super::summarize_findings(&fixtures[0].query(&["findings"])),
            if additions.is_empty() {
                additions
            } else {
                additions + &fixtures[0].read("baseline.toml")
            },
        )
    }

    fn record(&self, fixture: &Fixture, options: &[&str]) {
        let served = fixture.work_dir.join("served");
        let path = format!("{}:{PATH}", env_path("E2E_TOOLCHAIN").display());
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
        fixture
            .command([
                "sh",
                "-ec",
                &format!("mkdir project served; {}", self.prepare),
            ])
            .env("PATH", &path)
            .assert_success();
        let mut run = fixture.mcp_session(options, &json!(self.calls));
        run.env("URL", url)
            .env("PATH", path)
            .env("PYTHON", env_path("E2E_MCP").join("bin/python"));
        run.current_dir(fixture.work_dir.join("project"))
            .assert_success();
    }
}
