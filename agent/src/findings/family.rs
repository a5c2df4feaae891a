//! Who each process is, and where it stands in the tree.

use std::sync::Arc;

use foldhash::HashMap;

use crate::bounded_cache::BoundedCache;
use crate::event::text::file_name;
use crate::event::text::head;
use crate::event::{Event, Kind, Process, ProcessId, Proxy, Reason, Source, Time};

/// As many as the probes can track. More than this means that exits were lost.
const LIVING_MAX: usize = 32 * 1024;
const ANCESTORS_MAX: usize = 64;
const NAME_MAX: usize = 255;

const SHELLS: &[&str] = &["ash", "bash", "busybox", "dash", "ksh", "sh", "zsh"];
const INTERPRETERS: &[&str] = &[
    "bun", "deno", "node", "nodejs", "perl", "php", "python", "ruby",
];
/// They fetch, unpack and run other people's files all day.
const PACKAGE_MANAGERS: &[&str] = &[
    "apk",
    "apt",
    "apt-get",
    "bun",
    "bundle",
    "cargo",
    "composer",
    "conda",
    "dnf",
    "dpkg",
    "gem",
    "go",
    "mamba",
    "micromamba",
    "npm",
    "npm-cli",
    "npx",
    "npx-cli",
    "pdm",
    "pip",
    "pipx",
    "pnpm",
    "poetry",
    "rpm",
    "rustup",
    "twine",
    "uv",
    "uvx",
    "yarn",
];

/// A process between one exec and the next.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub id: ProcessId,
    pub parent: Option<ProcessId>,
    pub born: Time,
    /// What people would call it: for an interpreter, its script.
    pub name: Arc<str>,
    /// Its name before its last exec.
    pub launcher: Arc<str>,
    /// The path of its script.
    pub script: Option<Arc<str>>,
    pub is_shell: bool,
    /// The topmost of the unbroken line of shells above it, or else itself. The commands of one script share it.
    pub tree: ProcessId,
    /// The first of the unbroken line of new processes above it that nothing explains.
    pub branch: ProcessId,
    is_unexplained: bool,
    /// The topmost setting in its line, so that unsetting a variable changes nothing.
    pub proxy: Option<Arc<Proxy>>,
}

impl Member {
    /// Whether its name is one of these, but for a version or an extension.
    pub fn is_one_of(&self, names: &[&str]) -> bool {
        let name = if self.name.starts_with("git-") {
            "git"
        } else {
            bare(&self.name)
        };
        names.contains(&name)
    }

    pub fn is_package_manager(&self) -> bool {
        self.is_one_of(PACKAGE_MANAGERS)
    }
}

pub struct Family {
    living: HashMap<ProcessId, Arc<Member>>,
    ended: BoundedCache<ProcessId, Arc<Member>>,
    /// When the sandbox was first seen to use tools.
    pub first_call: Option<Time>,
}

impl Family {
    pub fn new() -> Family {
        Family {
            living: HashMap::default(),
            ended: BoundedCache::new(512),
            first_call: None,
        }
    }

    pub fn get(&self, id: ProcessId) -> Option<&Arc<Member>> {
        self.living.get(&id).or_else(|| self.ended.get(&id))
    }

    /// A process, and then its ancestors.
    pub fn line(&self, id: ProcessId) -> impl Iterator<Item = ProcessId> {
        std::iter::successors(Some(id), |id| self.get(*id)?.parent).take(ANCESTORS_MAX)
    }

    /// Returns the process behind the event.
    pub fn learn(&mut self, event: &Event) -> Option<Arc<Member>> {
        if matches!(event.kind, Kind::ToolStart | Kind::ToolDefine) {
            self.first_call.get_or_insert(event.time);
        }
        let process = event
            .process
            .as_deref()
            .filter(|_| matches!(event.source, Source::Kernel | Source::Sandtrail))?;
        let known = self.get(process.id).cloned();
        let has_new_program = process.argv.is_some() && event.error.is_none();
        let member = match known {
            Some(known) if matches!(event.kind, Kind::ProcessExit | Kind::ProcessLeave) => {
                self.living.remove(&process.id);
                self.ended.insert(process.id, known.clone());
                return Some(known);
            }
            Some(known) if !has_new_program => return Some(known),
            Some(known) => Member::clone(&known),
            None => self.newcomer(process, event.time),
        };
        let reason = event.cause.as_ref().and_then(|cause| cause.reason);
        let member = Member {
            is_unexplained: matches!(reason, Some(Reason::Unexplained | Reason::Pending)),
            ..member
        };
        let member = Arc::new(if has_new_program {
            after_exec(member, process)
        } else {
            member
        });
        if self.living.len() >= LIVING_MAX {
            self.living.clear();
        }
        self.living.insert(process.id, member.clone());
        Some(member)
    }

    fn newcomer(&self, process: &Process, born: Time) -> Member {
        let (id, parent) = (process.id, process.parent);
        let Some(above) = parent.and_then(|parent| self.get(parent)) else {
            let name = head(process.name().unwrap_or("a process"), NAME_MAX).into();
            return Member {
                id,
                parent,
                born,
                name,
                tree: id,
                branch: id,
                ..Member::default()
            };
        };
        let is_new = self.first_call.is_some_and(|first| above.born > first);
        let (tree, branch) = (
            if above.is_shell { above.tree } else { id },
            if above.is_unexplained && is_new {
                above.branch
            } else {
                id
            },
        );
        Member {
            id,
            parent,
            born,
            tree,
            branch,
            ..Member::clone(above)
        }
    }
}

fn after_exec(member: Member, process: &Process) -> Member {
    let (exe, argv) = (
        process.name().unwrap_or_default(),
        process.argv.as_deref().unwrap_or_default(),
    );
    // `sh` is a link to `dash`, and every command is one to `busybox`.
    let called = argv
        .first()
        .map(|first| file_name(first))
        .filter(|_| SHELLS.contains(&exe))
        .unwrap_or(exe);
    let is_shell = SHELLS.contains(&called.trim_start_matches('-'));
    let operand = (is_shell || INTERPRETERS.contains(&bare(exe)))
        .then(|| operand(argv))
        .flatten();
    let in_cwd = |path: &str| {
        let start = process
            .cwd
            .as_deref()
            .filter(|_| !path.starts_with('/'))
            .unwrap_or_default();
        let mut parts = Vec::new();
        for part in start
            .split('/')
            .chain(path.split('/'))
            .filter(|part| !["", "."].contains(part))
        {
            if part == ".." {
                _ = parts.pop()
            } else {
                parts.push(part)
            }
        }
        format!("/{}", parts.join("/"))
    };
    let script = process.script.clone().or(operand
        .filter(|(_, is_module)| !is_module)
        .map(|(path, _)| in_cwd(path)));
    let name = script
        .as_deref()
        .or(operand.map(|(module, _)| module))
        .map_or(called, file_name);
    Member {
        name: head(name, NAME_MAX).into(),
        launcher: member.name,
        script: script.map(Arc::from),
        is_shell,
        proxy: member.proxy.or(process.proxy.clone()),
        ..member
    }
}

/// What an interpreter is told to run, and whether that is a module. `None` if it is given the code itself.
fn operand(argv: &[String]) -> Option<(&str, bool)> {
    const LENGTH_MAX: usize = 4096;
    // As in `bash -euo pipefail` and `python -W ignore`.
    let has_value = |flag: &str| {
        flag.starts_with('-') && !flag.starts_with("--") && flag.ends_with(['o', 'W', 'X'])
    };
    let options = argv
        .windows(2)
        .take_while(|two| two[1].starts_with('-') || has_value(&two[0]))
        .count();
    let (flags, rest) = argv.get(1..)?.split_at(options);
    let takes_code = |flag: &String| {
        ["-", "--eval", "--print"].contains(&&**flag)
            || (flag.starts_with('-')
                && !flag.starts_with("--")
                && flag.ends_with(['c', 'p', 'r', 's']))
    };
    let is_inline = flags.iter().any(takes_code)
        || (flags.iter().any(|flag| flag == "-e") && !argv[0].ends_with("sh"));
    let operand = rest
        .first()
        .filter(|operand| !is_inline && operand.len() <= LENGTH_MAX)?;
    Some((operand, flags.last().is_some_and(|flag| flag == "-m")))
}

/// `python` of `python3.11`, and `npm-cli` of `npm-cli.js`.
fn bare(name: &str) -> &str {
    name.split('.')
        .next()
        .unwrap_or(name)
        .trim_end_matches(|c: char| c.is_ascii_digit())
}
