//! What an event did, reduced to the few kinds that matchers, rules and views ask about.

use std::sync::Arc;

use crate::event::{Access, Event, File, Kind, Net, Process, Protocol, Source};

/// What an event did, or tried to do: look at the event's `error` to tell which.
#[derive(Clone, Copy, Debug, strum::EnumDiscriminants)]
#[strum_discriminants(name(OperationKind))]
pub enum Operation<'a> {
    Exec(&'a Process),
    Exit,
    Read(&'a Arc<str>),
    /// It gives this path new contents. For a rename or a link, the path is the new name.
    Write(&'a Arc<str>),
    MakeFolder(&'a Arc<str>),
    /// Any other change to a file: a deletion, or new permissions.
    Alter(&'a Arc<str>),
    /// A connection, or the destination that it asked for.
    Connect(&'a Net),
    /// A question to a name server.
    Resolve(&'a str),
    /// Any other use of a socket, or a policy's verdict on one.
    Socket,
    Other,
}

impl<'a> Operation<'a> {
    pub fn of(event: &'a Event) -> Operation<'a> {
        if let Some(file) = &event.file {
            return Operation::on_file(event.kind, file);
        }
        let detail = event.detail();
        match (event.kind, &event.process, &detail.net, &detail.dns) {
            (Kind::ProcessExec, Some(process), ..) => Operation::Exec(process),
            (Kind::ProcessExit, ..) => Operation::Exit,
            (Kind::NetConnect | Kind::NetDestination, _, Some(net), _) => Operation::Connect(net),
            (Kind::DnsQuery, _, _, Some(dns)) => Operation::Resolve(&dns.name),
            (_, _, Some(_), _) => Operation::Socket,
            _ => Operation::Other,
        }
    }

    pub fn on_file(kind: Kind, file: &'a File) -> Operation<'a> {
        match kind {
            Kind::FileOpen if file.access == Some(Access::Read) && !file.created => {
                Operation::Read(&file.path)
            }
            Kind::FileOpen | Kind::FileTruncate | Kind::FileRename | Kind::FileLink => {
                Operation::Write(file.to.as_ref().unwrap_or(&file.path))
            }
            Kind::FileMkdir => Operation::MakeFolder(&file.path),
            Kind::FileDelete | Kind::FileMknod | Kind::FileChmod | Kind::FileChown => {
                Operation::Alter(&file.path)
            }
            _ => Operation::Other,
        }
    }

    /// The operation, if the kernel saw it and it had an effect worth judging. Of routine events,
    /// only a read that succeeded has one.
    pub fn observed(event: &'a Event) -> Operation<'a> {
        if event.source != Source::Kernel || (event.routine && event.error.is_some()) {
            return Operation::Other;
        }
        let operation = Operation::of(event);
        match operation {
            Operation::Read(_) => operation,
            _ if event.routine => Operation::Other,
            Operation::Connect(net) if net.repeats_a_contact() => Operation::Other,
            _ => operation,
        }
    }

    /// The path that it changes.
    pub fn changed_path(self) -> Option<&'a Arc<str>> {
        match self {
            Operation::Write(path) | Operation::MakeFolder(path) | Operation::Alter(path) => {
                Some(path)
            }
            _ => None,
        }
    }

    /// A connection over IP to anything but a name server.
    pub fn egress(self) -> Option<&'a Net> {
        let Operation::Connect(net) = self else {
            return None;
        };
        let has_target = net.address.is_some() || net.host.is_some();
        if net.protocol == Protocol::Unix || !has_target || net.is_dns_lookup() {
            return None;
        }
        Some(net)
    }
}

impl OperationKind {
    pub fn changes_a_file(self) -> bool {
        matches!(self, Self::Write | Self::MakeFolder | Self::Alter)
    }
}
