//! The little that the correlator keeps of an event, so that it can work out its cause again.

use std::sync::Arc;

use crate::event::{Event, Net, ProcessId, Protocol, Time};
use crate::model::{Operation, OperationKind};

#[derive(Clone, Debug)]
pub struct EventFacts {
    pub process: ProcessId,
    pub time: Time,
    pub operation: OperationKind,
    pub is_routine: bool,
    /// It is a part of setting up a sandbox, or of leading up to a command.
    pub is_set_up: bool,
    pub subject: Subject,
}

/// What an event touched.
#[derive(Clone, Debug)]
pub enum Subject {
    Nothing,
    /// A path and, for a rename or a hard link, the new one.
    File(Arc<str>, Option<Arc<str>>),
    /// Boxed, because most events are of files.
    Host(Box<RemoteHost>),
    UnixSocket,
}

#[derive(Clone, Debug)]
pub struct RemoteHost {
    /// Its address and its name, as far as they are known.
    pub names: Vec<String>,
    pub port: Option<u16>,
    /// It is the machine that the sandbox runs on.
    pub is_local: bool,
}

impl EventFacts {
    pub fn of(event: &Event, process: ProcessId) -> EventFacts {
        EventFacts {
            process,
            time: event.time,
            operation: Operation::of(event).into(),
            is_routine: event.routine,
            is_set_up: event.file.as_ref().is_some_and(|file| file.wrapper),
            subject: Subject::of(event),
        }
    }

    /// Whether it is a routine event, an exec or an exit, all of which any process has.
    pub fn is_incidental(&self) -> bool {
        self.is_routine || matches!(self.operation, OperationKind::Exec | OperationKind::Exit)
    }

    pub fn is_to_local_port(&self, ports: &[u16]) -> bool {
        let Subject::Host(host) = &self.subject else {
            return false;
        };
        host.is_local && host.port.is_some_and(|port| ports.contains(&port))
    }

    pub fn changes_a_file(&self) -> bool {
        !self.is_routine && self.operation.changes_a_file()
    }
}

impl Subject {
    fn of(event: &Event) -> Subject {
        if let Some(file) = &event.file {
            return match &file.to {
                // The target of a symbolic link is not touched.
                Some(name) if file.symbolic == Some(true) => Subject::File(name.clone(), None),
                to => Subject::File(file.path.clone(), to.clone()),
            };
        }
        let detail = event.detail();
        let host = match (&detail.dns, &detail.net) {
            (Some(dns), _) => RemoteHost {
                names: vec![dns.name.clone()],
                port: None,
                is_local: false,
            },
            (_, Some(net)) if net.protocol == Protocol::Unix => return Subject::UnixSocket,
            (_, Some(net)) => RemoteHost::of(net),
            _ => return Subject::Nothing,
        };
        Subject::Host(Box::new(host))
    }

    pub fn is_file_or_host(&self) -> bool {
        matches!(self, Subject::File(..) | Subject::Host(_))
    }
}

impl RemoteHost {
    fn of(net: &Net) -> RemoteHost {
        let is_loopback = net.address.is_some_and(|address| address.is_loopback());
        let mut names = Vec::from_iter(net.host.clone());
        names.extend(net.address.map(|address| address.to_string()));
        if is_loopback {
            names.push("localhost".to_owned());
        }
        // As in `host.docker.internal`, by which a container reaches its host.
        let name = net.host.as_deref().unwrap_or_default();
        let is_containers_host = name.starts_with("host.") && name.ends_with(".internal");
        RemoteHost {
            names,
            port: net.port,
            is_local: net.proxy.is_none() && (is_loopback || is_containers_host),
        }
    }
}
