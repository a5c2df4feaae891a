//! Parses the argument of `why`, and matches events against it.

use std::path::{Path, PathBuf};

use crate::event::{Detail, Event, Kind, Mount, Net};

/// A word such as `example.com` may be a file or a host, so both are searched for.
#[derive(Clone)]
pub struct WhyQuery {
    pid: Option<u32>,
    host: Option<Net>,
    /// The absolute path, with and without its links resolved.
    paths: Vec<PathBuf>,
    /// A relative path matches at any depth, since the sandbox's working folder may differ from
    /// ours.
    suffix: Option<PathBuf>,
}

impl WhyQuery {
    pub fn parse(word: &str) -> WhyQuery {
        let pid = word.parse().ok();
        let path = Path::new(word);
        let may_be_host = pid.is_none() && (word.contains("://") || !word.contains('/'));
        // The file itself may be gone.
        let in_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let forms = [
            std::path::absolute(path).ok(),
            path.canonicalize().ok(),
            in_folder(),
        ];
        WhyQuery {
            pid,
            host: may_be_host.then(|| Net::from_endpoint(word)),
            paths: forms.into_iter().flatten().collect(),
            suffix: (pid.is_none() && path.is_relative() && !word.starts_with("./"))
                .then(|| path.into()),
        }
    }

    /// Adds the paths that the host's paths have in a container with these mounts.
    pub fn seen_through(&self, mounts: &[Mount]) -> WhyQuery {
        let mut query = self.clone();
        for mount in mounts {
            for path in &self.paths {
                if let Ok(rest) = path.strip_prefix(&mount.source) {
                    query.paths.push(Path::new(&mount.target).join(rest));
                }
            }
        }
        query
    }

    pub fn matches(&self, event: &Event) -> bool {
        if matches!(event.kind, Kind::NetClose | Kind::Finding) {
            return false;
        }
        self.matches_pid(event) || self.matches_path(event) || self.matches_host(event)
    }

    fn matches_pid(&self, event: &Event) -> bool {
        let is_start = matches!(
            event.kind,
            Kind::ProcessExec | Kind::ProcessFork | Kind::ProcessJoin
        );
        is_start
            && event
                .process
                .as_ref()
                .is_some_and(|process| Some(process.pid) == self.pid)
    }

    fn matches_path(&self, event: &Event) -> bool {
        // Renaming a folder puts everything in it at a new path.
        if event.kind == Kind::FileRename
            && let Some(to) = event.file.as_ref().and_then(|file| file.to.as_deref())
            && self.paths.iter().any(|wanted| wanted.starts_with(to))
        {
            return true;
        }
        event.paths().any(|path| self.is_path(Path::new(path)))
    }

    fn matches_host(&self, event: &Event) -> bool {
        let Some(wanted) = &self.host else {
            return false;
        };
        let Detail { dns, net, .. } = event.detail();
        dns.as_ref()
            .is_some_and(|dns| Some(&dns.name) == wanted.host.as_ref())
            || net.as_ref().is_some_and(|net| is_endpoint(net, wanted))
    }

    pub fn may_be_path(&self) -> bool {
        self.pid.is_none()
    }

    pub fn is_path(&self, path: &Path) -> bool {
        self.paths.iter().any(|wanted| wanted == path)
            || self
                .suffix
                .as_ref()
                .is_some_and(|suffix| path.ends_with(suffix))
    }
}

fn is_endpoint(net: &Net, wanted: &Net) -> bool {
    if let Some(tunnel) = &net.tunnel
        && is_endpoint(&Net::from_endpoint(tunnel), wanted)
    {
        return true;
    }
    let is_host = match wanted.host.as_deref() {
        Some("localhost") => net.is_loopback(),
        Some(name) => net.host.as_deref() == Some(name),
        None => net.address == wanted.address,
    };
    is_host && wanted.port.is_none_or(|port| net.port == Some(port))
}
