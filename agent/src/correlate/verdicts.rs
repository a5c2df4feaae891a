//! Which of the kernel's connects a policy's verdict is about.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::bounded_cache::BoundedCache;
use crate::event::{Event, Kind, Net, Policy, Process, Source, Time};

const CONNECTS_MAX: usize = 512;
/// How far apart a connect and its verdict can be.
const WINDOW: Duration = Duration::from_secs(5);
/// A verdict on a request may be logged this long after its process has ended.
const AFTERLIFE: Duration = Duration::from_millis(50);
/// Where the sandbox's proxy listens, if it has one.
const PROXY_PORT: u16 = 3128;

struct Connect {
    time: Time,
    process: Arc<Process>,
    net: Net,
    /// Where its verdict said that it went.
    judged: Option<Net>,
    process_ended: Time,
}

pub struct Verdicts {
    connects: VecDeque<Connect>,
    /// The names that a log has given for made-up addresses.
    names: BoundedCache<IpAddr, String>,
}

impl Verdicts {
    pub fn new() -> Verdicts {
        Verdicts {
            connects: VecDeque::new(),
            names: BoundedCache::new(256),
        }
    }

    /// Also gives a connect the name that a log has given its address.
    pub fn learn(&mut self, event: &mut Event) {
        let (time, net) = (
            event.time,
            event.detail.as_mut().and_then(|detail| detail.net.as_mut()),
        );
        match (event.kind, event.source, &event.process, net) {
            (
                Kind::LogEntry,
                _,
                _,
                Some(Net {
                    address: Some(address),
                    host: Some(name),
                    ..
                }),
            ) => self.names.insert(*address, name.clone()),
            (Kind::NetConnect, Source::Kernel, Some(process), Some(net))
                if net.address.is_some() && !event.routine =>
            {
                net.host = net
                    .host
                    .take()
                    .or_else(|| self.names.get(&net.address?).cloned());
                if self.connects.len() >= CONNECTS_MAX {
                    self.connects.pop_front();
                }
                self.connects.push_back(Connect {
                    time,
                    process: process.clone(),
                    net: net.clone(),
                    judged: None,
                    process_ended: Time::MAX,
                });
            }
            (Kind::ProcessExit, Source::Kernel, Some(process), _) => self
                .connects
                .iter_mut()
                .filter(|it| it.process.id == process.id)
                .for_each(|it| it.process_ended = time),
            _ => {}
        }
    }

    /// Gives a verdict the process that made its connection. Returns whether it needs to wait for that no longer.
    pub fn join(&mut self, event: &mut Event) -> bool {
        let Some((policy, net)) = event
            .detail
            .as_mut()
            .and_then(|it| it.policy.as_ref().zip(it.net.as_mut()))
        else {
            return true;
        };
        if event.process.is_none() && net.port.is_some() {
            let is_of_a_request = policy.url.is_some() && policy.program.is_none();
            let connect = if is_of_a_request {
                self.carrier(net, event.time)
            } else {
                self.subject(policy, net, event.time)
            };
            let Some(connect) = connect else { return false };
            event.process = Some(connect.process.clone());
            if is_same_place(&connect.net, net) {
                (net.address, net.host) = (
                    connect.net.address,
                    net.host.take().or(connect.net.host.clone()),
                );
            }
            connect.judged.get_or_insert(net.clone());
        }
        true
    }

    /// A pid of 0 leaves the program, the destination and the time.
    fn subject(&mut self, policy: &Policy, to: &Net, time: Time) -> Option<&mut Connect> {
        let fits = |connect: &&mut Connect| {
            let process = &connect.process;
            let is_its_process = match policy.pid {
                Some(pid) => pid == process.inner_pid.unwrap_or(process.pid) || pid == process.pid,
                None => policy
                    .program
                    .as_deref()
                    .is_none_or(|program| process.name() == program.rsplit('/').next()),
            };
            is_its_process
                && connect.judged.is_none()
                && (time - WINDOW..=time + WINDOW).contains(&connect.time)
        };
        let (direct, mut others): (Vec<_>, Vec<_>) = self
            .connects
            .iter_mut()
            .filter(fits)
            .partition(|it| is_same_place(&it.net, to));
        others.retain(|connect| connect.net.port == Some(PROXY_PORT));
        // One program's connects to one place get one verdict, so it does not matter which gets which. Through a
        // proxy the place is unknown, and it does.
        let is_one_process = others
            .windows(2)
            .all(|pair| pair[0].process.id == pair[1].process.id);
        let candidates = if direct.is_empty() && is_one_process {
            others
        } else {
            direct
        };
        candidates
            .into_iter()
            .min_by_key(|connect| connect.time.0.abs_diff(time.0))
    }

    /// The connection that a request went over, if only one process could have made it.
    fn carrier(&mut self, to: &Net, time: Time) -> Option<&mut Connect> {
        let was_open =
            |it: &&mut Connect| it.time <= time + AFTERLIFE && time <= it.process_ended + AFTERLIFE;
        let mut open: Vec<_> = self.connects.iter_mut().filter(was_open).collect();
        open.retain(|connect| is_same_place(connect.judged.as_ref().unwrap_or(&connect.net), to));
        // The supervisor's own connection to the real host has no verdict.
        if open.iter().any(|connect| connect.judged.is_some()) {
            open.retain(|connect| connect.judged.is_some());
        }
        open.windows(2)
            .all(|pair| pair[0].process.id == pair[1].process.id)
            .then(|| open.pop())?
    }
}

fn is_same_place(a: &Net, b: &Net) -> bool {
    let is_same_host = match (&a.host, &b.host) {
        (Some(a), Some(b)) => a == b,
        (None, Some(name)) if name == "localhost" => {
            a.address.is_some_and(|address| address.is_loopback())
        }
        _ => false,
    };
    a.port == b.port && (is_same_host || (a.address.is_some() && a.address == b.address))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::ProcessId;

    fn connect(pid: u32, exe: &str, to: &str) -> Event {
        let id = ProcessId {
            pid,
            start_ticks: 1,
        };
        let process = Process {
            id,
            pid,
            inner_pid: Some(pid % 100),
            exe: Some(exe.into()),
            ..Process::default()
        };
        let event = Event {
            process: Some(Arc::new(process)),
            ..Event::new(Time(0), Kind::NetConnect, Source::Kernel)
        };
        event.with(|detail| detail.net = Some(Net::from_endpoint(to)))
    }

    fn joined(verdicts: &mut Verdicts, policy: Policy, to: &str) -> Option<u32> {
        let mut event =
            Event::new(Time(1), Kind::PolicyDecision, Source::Openshell).with(|detail| {
                (detail.policy, detail.net) = (Some(policy), Some(Net::from_endpoint(to)))
            });
        verdicts.join(&mut event);
        event.process.map(|process| process.pid)
    }

    #[test]
    fn through_a_proxy_only_a_pid_tells_two_programs_apart() {
        let mut verdicts = Verdicts::new();
        for pid in [101, 102] {
            verdicts.learn(&mut connect(pid, "/usr/bin/curl", "10.200.0.1:3128"));
        }
        let curl = |pid| Policy {
            program: Some("/usr/bin/curl".into()),
            pid,
            ..Policy::default()
        };
        assert_eq!(joined(&mut verdicts, curl(None), "a.example:443"), None);
        assert_eq!(
            joined(&mut verdicts, curl(Some(2)), "a.example:443"),
            Some(102)
        );
        let request = Policy {
            url: Some("http://a.example/".into()),
            ..Policy::default()
        };
        assert_eq!(joined(&mut verdicts, request, "a.example:443"), Some(102));
    }

    #[test]
    fn without_a_pid_the_program_and_the_place_must_fit() {
        let mut verdicts = Verdicts::new();
        for (pid, exe, to) in [
            (1, "/bin/git", "198.18.0.2:443"),
            (2, "/bin/curl", "198.18.0.3:443"),
            (3, "/bin/curl", "198.18.0.2:443"),
        ] {
            verdicts.learn(&mut connect(pid, exe, to));
        }
        let curl = || Policy {
            program: Some("/usr/bin/curl".into()),
            ..Policy::default()
        };
        assert_eq!(joined(&mut verdicts, curl(), "198.18.0.2:443"), Some(3));
        assert_eq!(joined(&mut verdicts, curl(), "198.18.0.2:443"), None);
    }
}
