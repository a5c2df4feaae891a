//! The paths and hosts that a call's arguments name.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use url::Url;

use crate::event::{Event, Evidence, Kind, Net};

/// How many paths, and how many hosts, are taken from one call.
const TARGETS_MAX: usize = 64;
const TARGET_LEN_MAX: usize = 4096;
const BRIDGE_PORTS: std::ops::Range<u16> = 9100..9200;

/// What an event touched, under up to two names.
#[derive(Clone, Debug)]
pub enum Subject {
    Nothing,
    Paths(Arc<str>, Option<Arc<str>>),
    Hosts(Arc<str>, Option<Arc<str>>),
    /// A connect to where MCP bridges listen: ours unless told otherwise, and DarkShell's.
    Bridge,
}

impl Subject {
    pub fn of(event: &Event) -> Subject {
        let detail = event.detail();
        if let Some(name) = event
            .file
            .as_ref()
            .filter(|file| file.symbolic == Some(true))
            .and_then(|it| it.to.clone())
        {
            // The target of a symbolic link is not touched.
            Subject::Paths(name, None)
        } else if let Some(file) = &event.file {
            Subject::Paths(file.path.clone(), file.to.clone())
        } else if let Some(dns) = &detail.dns {
            Subject::Hosts(dns.name.as_str().into(), None)
        } else if event.kind == Kind::NetConnect && detail.net.as_ref().is_some_and(is_to_a_bridge)
        {
            Subject::Bridge
        } else if let Some((net, address)) = detail
            .net
            .as_ref()
            .and_then(|net| Some((net, net.address?)))
        {
            let name = net
                .host
                .as_deref()
                .or(address.is_loopback().then_some("localhost"));
            Subject::Hosts(address.to_string().into(), name.map(Arc::from))
        } else {
            Subject::Nothing
        }
    }

    pub fn evidence(&self) -> Evidence {
        if matches!(self, Subject::Hosts(..) | Subject::Bridge) {
            Evidence::Host
        } else {
            Evidence::Path
        }
    }
}

fn is_to_a_bridge(net: &Net) -> bool {
    let is_the_host = net.address.is_some_and(|address| address.is_loopback())
        || net
            .host
            .as_ref()
            .is_some_and(|name| name.starts_with("host.") && name.ends_with(".internal"));
    is_the_host && net.port.is_some_and(|port| BRIDGE_PORTS.contains(&port))
}

#[derive(Clone, Debug, Default)]
pub struct Targets {
    paths: Vec<String>,
    hosts: Vec<String>,
    /// Some of the paths are from a patch.
    pub has_patch: bool,
}

impl Targets {
    pub fn of(arguments: &Value) -> Targets {
        let mut targets = Targets::default();
        for_each_string(arguments, "", &mut |key, text| {
            targets.add(&key.to_ascii_lowercase(), text)
        });
        targets
    }

    pub fn add_all(&mut self, other: Targets) {
        self.has_patch |= other.has_patch;
        for (own, more) in [
            (&mut self.paths, other.paths),
            (&mut self.hosts, other.hosts),
        ] {
            own.extend(more);
            own.sort();
            own.dedup();
            own.truncate(2 * TARGETS_MAX);
        }
    }

    fn add(&mut self, key: &str, text: &str) {
        for path in patched_paths(text).take(TARGETS_MAX.saturating_sub(self.paths.len())) {
            self.paths.push(path.to_owned());
            self.has_patch = true;
        }
        if text.is_empty() || text.len() > TARGET_LEN_MAX || text.contains('\n') {
            return;
        }
        let is_about = |words: &[&str]| words.iter().any(|word| key.contains(word));
        let (list, target) = match Url::parse(text).ok().filter(|_| text.contains("://")) {
            Some(url) if url.scheme() == "file" => (
                &mut self.paths,
                url.to_file_path()
                    .map(|path| path.display().to_string())
                    .unwrap_or_default(),
            ),
            Some(url) => (
                &mut self.hosts,
                url.host_str()
                    .unwrap_or_default()
                    .trim_matches(['[', ']', '.'])
                    .to_owned(),
            ),
            None if text.starts_with('/')
                || is_about(&["path", "file", "dir", "folder", "cwd"]) =>
            {
                (&mut self.paths, text.to_owned())
            }
            None if is_about(&["host", "domain", "address"]) => {
                (&mut self.hosts, text.to_ascii_lowercase())
            }
            None => return,
        };
        if list.len() < TARGETS_MAX && !target.is_empty() {
            list.push(target);
        }
    }

    pub fn name_exactly(&self, subject: &Subject, cwd: Option<&str>) -> bool {
        match subject {
            Subject::Hosts(first, second) => [first]
                .into_iter()
                .chain(second)
                .any(|name| self.hosts.iter().any(|host| **host == **name)),
            Subject::Bridge => self
                .hosts
                .iter()
                .any(|host| matches!(&**host, "localhost" | "127.0.0.1" | "::1")),
            _ => self.any_path(subject, cwd, |touched, named| {
                touched == named || is_draft_of(touched, named)
            }),
        }
    }

    /// Whether the subject is a named path, or inside a named folder.
    pub fn contain(&self, subject: &Subject, cwd: Option<&str>) -> bool {
        self.any_path(subject, cwd, |touched, named| touched.starts_with(named))
    }

    /// Whether the subject is a folder on the way to a named path.
    pub fn lie_below(&self, subject: &Subject, cwd: Option<&str>) -> bool {
        self.any_path(subject, cwd, |touched, named| named.starts_with(touched))
    }

    /// Whether the call says where it works. One that does not could touch anything.
    pub fn have_absolute_path(&self) -> bool {
        self.paths.iter().any(|path| path.starts_with('/'))
    }

    fn any_path(
        &self,
        subject: &Subject,
        cwd: Option<&str>,
        fits: impl Fn(&Path, &Path) -> bool,
    ) -> bool {
        let Subject::Paths(first, second) = subject else {
            return false;
        };
        [first]
            .into_iter()
            .chain(second)
            .map(|touched| Path::new(&**touched))
            .any(|touched| {
                self.paths.iter().any(|named| match cwd {
                    _ if named.contains("..") => fits(
                        touched,
                        &without_dots(&Path::new(cwd.unwrap_or_default()).join(named)),
                    ),
                    _ if named.starts_with('/') => fits(touched, Path::new(named)),
                    Some(cwd) => fits(touched, &Path::new(cwd).join(named)),
                    None => false,
                })
            })
    }
}

/// The files of a patch in OpenAI's format, also where it is a string in a script.
fn patched_paths(text: &str) -> impl Iterator<Item = &str> {
    let patch = text
        .split_once("*** Begin Patch")
        .map_or("", |(_, patch)| patch);
    let lines = patch.lines().flat_map(|line| line.split("\\n"));
    let leads = [
        "*** Add File: ",
        "*** Update File: ",
        "*** Delete File: ",
        "*** Move to: ",
    ];
    let paths = lines.filter_map(move |line| leads.iter().find_map(|lead| line.strip_prefix(lead)));
    paths
        .map(str::trim)
        .filter(|path| (1..=TARGET_LEN_MAX).contains(&path.len()))
}

/// Whether a file is a temporary one beside `named`, such as `a.txt.tmp.7` or `.a.txt.1f96.tmp`.
fn is_draft_of(touched: &Path, named: &Path) -> bool {
    let Some((draft, name)) = touched
        .file_name()
        .and_then(|it| it.to_str())
        .zip(named.file_name().and_then(|it| it.to_str()))
    else {
        return false;
    };
    let ending = draft
        .strip_prefix(name)
        .or_else(|| draft.strip_prefix('.')?.strip_prefix(name));
    let is_temporary = |ending: &str| {
        let parts = || ending.split(['.', '-', '_']);
        // What else follows must be a number, or `a.txt.tmp` would be a draft of `a`.
        ending.starts_with('.')
            && parts().any(|part| part == "tmp")
            && parts()
                .all(|part| part == "tmp" || part.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    ending.is_some_and(is_temporary) && touched.parent() == named.parent()
}

fn without_dots(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        if part == Component::ParentDir {
            _ = plain.pop()
        } else {
            plain.push(part)
        }
        plain
    })
}

/// Visits each string with the key that it, or its list, is under.
fn for_each_string(value: &Value, key: &str, visit: &mut impl FnMut(&str, &str)) {
    match value {
        Value::String(text) => visit(key, text),
        Value::Array(items) => items
            .iter()
            .for_each(|item| for_each_string(item, key, visit)),
        Value::Object(members) => members
            .iter()
            .for_each(|(key, member)| for_each_string(member, key, visit)),
        _ => {}
    }
}
