//! What `why` is asked about.

use std::path::{Path, PathBuf};

use crate::event::{Event, Kind, Net};

/// A word such as `example.com` may be a file or a host, so it is looked for as both.
pub struct Wanted {
    pid: Option<u32>,
    host: Option<Net>,
    /// As given, and with its links resolved.
    paths: Vec<PathBuf>,
    /// A relative path fits at any depth, since the sandbox's working folder need not be ours.
    ending: Option<PathBuf>,
}

impl Wanted {
    pub fn parse(word: &str) -> Wanted {
        let (pid, path) = (word.parse().ok(), Path::new(word));
        let may_be_host = pid.is_none() && (word.contains("://") || !word.contains('/'));
        // The file itself may be gone.
        let in_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let forms = [
            std::path::absolute(path).ok(),
            path.canonicalize().ok(),
            in_folder(),
        ];
        Wanted {
            pid,
            host: may_be_host.then(|| Net::to_endpoint(word)),
            paths: forms.into_iter().flatten().collect(),
            ending: (pid.is_none() && path.is_relative() && !word.starts_with("./"))
                .then(|| path.into()),
        }
    }

    pub fn matches(&self, event: &Event) -> bool {
        let (detail, process) = (event.detail(), event.process.as_deref());
        let starts = matches!(
            event.kind,
            Kind::ProcessExec | Kind::ProcessFork | Kind::ProcessJoin
        );
        let is_asked = |host: &Net| {
            detail
                .dns
                .as_ref()
                .is_some_and(|dns| Some(&dns.name) == host.host.as_ref())
        };
        let moved = event
            .file
            .as_ref()
            .filter(|_| event.kind == Kind::FileRename)
            .and_then(|file| file.to.as_deref());
        !matches!(event.kind, Kind::NetClose | Kind::Finding)
            && (moved
                .is_some_and(|folder| self.paths.iter().any(|wanted| wanted.starts_with(folder)))
                || (starts && process.is_some_and(|process| Some(process.pid) == self.pid))
                || event.paths().any(|path| self.is_path(Path::new(path)))
                || self.host.as_ref().is_some_and(|host| {
                    is_asked(host)
                        || detail
                            .net
                            .as_ref()
                            .is_some_and(|net| is_endpoint(net, host))
                }))
    }

    pub fn is_path(&self, path: &Path) -> bool {
        self.paths.iter().any(|wanted| wanted == path)
            || self
                .ending
                .as_ref()
                .is_some_and(|ending| path.ends_with(ending))
    }
}

fn is_endpoint(net: &Net, wanted: &Net) -> bool {
    let is_host = match wanted.host.as_deref() {
        Some("localhost") => net.address.is_some_and(|address| address.is_loopback()),
        Some(name) => net.host.as_deref() == Some(name),
        None => net.address == wanted.address,
    };
    is_host && wanted.port.is_none_or(|port| net.port == Some(port))
}
