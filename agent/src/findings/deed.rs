//! An event, reduced to what rules ask about.

use std::sync::Arc;

use crate::event::{Access, Event, Kind, Net, Process, Protocol, Source};

/// Only what the kernel saw is a deed. It may have failed.
#[derive(Clone, Copy)]
pub enum Deed<'a> {
    Run(&'a Process),
    Read(&'a Arc<str>),
    /// It gives this path new contents.
    Write(&'a Arc<str>),
    /// Any other change: a folder, a deletion, permissions.
    Alter(&'a Arc<str>),
    Connect(&'a Net),
    Resolve(&'a str),
    Nothing,
}

impl<'a> Deed<'a> {
    pub fn of(event: &'a Event) -> Deed<'a> {
        let is_idle = event.routine && (event.error.is_some() || event.kind != Kind::FileOpen);
        match (event.kind, &event.file) {
            _ if event.source != Source::Kernel || is_idle => Deed::Nothing,
            (Kind::FileOpen, Some(file)) if file.access == Some(Access::Read) && !file.created => {
                Deed::Read(&file.path)
            }
            // A terminal, or `/dev/null`.
            _ if event.routine => Deed::Nothing,
            (
                Kind::FileOpen | Kind::FileTruncate | Kind::FileRename | Kind::FileLink,
                Some(file),
            ) => Deed::Write(file.to.as_ref().unwrap_or(&file.path)),
            (Kind::Gap, _) => Deed::Nothing,
            (_, Some(file)) => Deed::Alter(&file.path),
            (Kind::ProcessExec, _) => event.process.as_deref().map_or(Deed::Nothing, Deed::Run),
            (Kind::NetConnect, _) => event
                .detail()
                .net
                .as_ref()
                .map_or(Deed::Nothing, Deed::Connect),
            (Kind::DnsQuery, _) => event
                .detail()
                .dns
                .as_ref()
                .map_or(Deed::Nothing, |dns| Deed::Resolve(&dns.name)),
            _ => Deed::Nothing,
        }
    }

    /// A connection over IP to anything but a name server.
    pub fn egress(self) -> Option<&'a Net> {
        let Deed::Connect(net) = self else {
            return None;
        };
        (net.protocol != Protocol::Unix && net.address.is_some() && !net.is_dns_lookup())
            .then_some(net)
    }
}

/// Whether a path is inside somebody else's package, where test keys and sample settings are common.
pub fn is_vendored(path: &str) -> bool {
    const FOLDERS: &[&str] = &[
        "/node_modules/",
        "/site-packages/",
        "/dist-packages/",
        "/.cargo/registry/",
        "/go/pkg/mod/",
    ];
    FOLDERS.iter().any(|folder| path.contains(folder)) || path.starts_with("/usr/share/")
}
