//! Finds the connect, as the kernel saw it, that a sandbox's policy has logged a verdict on.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::bounded_cache::BoundedCache;
use crate::event::text::file_name;
use crate::event::{Event, Kind, Net, Policy, Process, Protocol, Source, Time};
use crate::model::Overflow;

const CONNECTS_MAX: usize = 512;
const NAMES_MAX: usize = 256;
const PROXIES_MAX: usize = 64;
/// How far apart a connect and its verdict can be.
const WINDOW: Duration = Duration::from_secs(5);
/// A verdict on a request may be logged this long after its process has ended.
const LOGGING_DELAY: Duration = Duration::from_millis(50);

const TOO_MANY_CONNECTS: &str =
    "there were too many connections at once to join a verdict to its own";

struct RecentConnect {
    time: Time,
    process: Arc<Process>,
    net: Net,
    /// The host that it asked its proxy for.
    asked_for: Option<Net>,
    /// Where its verdict said that it went.
    destination: Option<Net>,
    process_ended: Time,
}

pub struct VerdictJoiner {
    connects: VecDeque<RecentConnect>,
    /// The time of the latest connect that was pushed out before it had a verdict.
    discarded_until: Time,
    /// The names that a log has given for made-up addresses.
    names: BoundedCache<IpAddr, String>,
    /// The ports of the sandbox's proxies, from its processes' variables and from its log.
    proxy_ports: BoundedCache<u16, ()>,
    pub overflow: Overflow,
}

impl VerdictJoiner {
    pub fn new() -> VerdictJoiner {
        VerdictJoiner {
            connects: VecDeque::new(),
            discarded_until: Time(i64::MIN),
            names: BoundedCache::new(NAMES_MAX),
            proxy_ports: BoundedCache::new(PROXIES_MAX),
            overflow: Overflow::default(),
        }
    }

    /// Also gives a connect the name that a log has given its address.
    pub fn learn(&mut self, event: &mut Event) {
        match (event.kind, event.source, &event.process) {
            (Kind::LogEntry, ..) => self.learn_log_entry(event),
            (Kind::NetConnect, Source::Kernel, _) if !event.routine => self.learn_connect(event),
            (Kind::NetDestination, Source::Kernel, _) => self.learn_destination(event),
            (Kind::ProcessExec, Source::Kernel, Some(process)) => {
                for server in process.proxy.iter().flat_map(|proxy| &proxy.servers) {
                    self.learn_proxy(&Net::from_endpoint(server));
                }
            }
            (Kind::ProcessExit, Source::Kernel, Some(process)) => {
                for connect in self
                    .connects
                    .iter_mut()
                    .filter(|it| it.process.id == process.id)
                {
                    connect.process_ended = event.time;
                }
            }
            _ => {}
        }
    }

    /// Gives a verdict the process that made its connection. Returns `false` for a verdict whose
    /// connect has not been seen.
    pub fn join(&mut self, event: &mut Event) -> bool {
        let Some(detail) = &mut event.detail else {
            return true;
        };
        let (Some(policy), Some(net)) = (&detail.policy, &mut detail.net) else {
            return true;
        };
        if event.process.is_some() || net.port.is_none() {
            return true;
        }
        let connect = if policy.url.is_some() && policy.program.is_none() {
            self.connect_of_request(net, event.time)
        } else {
            self.connect_of_verdict(policy, net, event.time)
        };
        let Some(connect) = connect else {
            return false;
        };
        event.process = Some(connect.process.clone());
        if is_same_endpoint(&connect.net, net) {
            net.address = connect.net.address;
            net.host = net.host.take().or(connect.net.host.clone());
        }
        connect.destination.get_or_insert(net.clone());
        true
    }

    /// An event is about to be stored. If it is a verdict whose connect was pushed out, that is a
    /// loss.
    pub fn stop_waiting_for(&mut self, event: &Event) {
        let is_unjoined = event.kind == Kind::PolicyDecision && event.process.is_none();
        if is_unjoined
            && event.detail().net.is_some()
            && event.time - WINDOW <= self.discarded_until
        {
            self.overflow.count(TOO_MANY_CONNECTS);
        }
    }

    fn learn_log_entry(&mut self, event: &Event) {
        let detail = event.detail();
        if let Some(Net {
            address: Some(address),
            host: Some(name),
            ..
        }) = &detail.net
        {
            self.names.insert(*address, name.clone());
        }
        if let (Some(log), Some(net)) = (&detail.log, &detail.net)
            && log.class.as_deref() == Some("NET:LISTEN")
        {
            self.learn_proxy(net);
        }
    }

    fn learn_proxy(&mut self, proxy: &Net) {
        if let Some(port) = proxy.port {
            self.proxy_ports.insert(port, ());
        }
    }

    fn learn_connect(&mut self, event: &mut Event) {
        let net = event.detail.as_mut().and_then(|detail| detail.net.as_mut());
        let (Some(process), Some(net)) = (&event.process, net) else {
            return;
        };
        let Some(address) = net.address else {
            return;
        };
        if net.host.is_none() {
            net.host = self.names.get(&address).cloned();
        }
        // A verdict is about the program that began the chain.
        if !net.relayed {
            self.remember(event.time, process.clone(), net.clone(), None);
        }
    }

    /// A request to a proxy shows which of the connections to that proxy a verdict is about.
    fn learn_destination(&mut self, event: &Event) {
        let (Some(process), Some(net)) = (&event.process, &event.detail().net) else {
            return;
        };
        if net.tunnel.is_some() {
            return;
        }
        let is_its_connect = |connect: &&mut RecentConnect| {
            connect.process.id == process.id && connect.net.local_port == net.local_port
        };
        match self.connects.iter_mut().rfind(is_its_connect) {
            Some(connect) if connect.asked_for.is_none() => connect.asked_for = Some(net.clone()),
            // A connection that is kept alive can ask for another host, long after it was made.
            _ => self.remember(event.time, process.clone(), net.clone(), Some(net.clone())),
        }
    }

    fn remember(&mut self, time: Time, process: Arc<Process>, net: Net, asked_for: Option<Net>) {
        if self.connects.len() >= CONNECTS_MAX
            && let Some(RecentConnect {
                time,
                destination: None,
                ..
            }) = self.connects.pop_front()
        {
            self.discarded_until = time;
        }
        self.connects.push_back(RecentConnect {
            time,
            process,
            net,
            asked_for,
            destination: None,
            process_ended: Time::MAX,
        });
    }

    /// A log that gives no pid leaves the program, the destination and the time to go by.
    fn connect_of_verdict(
        &mut self,
        policy: &Policy,
        to: &Net,
        time: Time,
    ) -> Option<&mut RecentConnect> {
        let fits = |connect: &&mut RecentConnect| {
            connect.destination.is_none()
                && (time - WINDOW..=time + WINDOW).contains(&connect.time)
                && is_named_by(policy, &connect.process)
        };
        let (direct, mut proxied): (Vec<_>, Vec<_>) = self
            .connects
            .iter_mut()
            .filter(fits)
            .partition(|it| it.is_to(to));
        proxied.retain(|RecentConnect { net, asked_for, .. }| {
            let is_known_proxy = net
                .port
                .is_some_and(|port| self.proxy_ports.get(&port).is_some());
            // With the pid, the process is right whichever of its connections this was.
            let may_be_proxy = policy.pid.is_some() && net.port != to.port;
            let asked_for_another = asked_for.as_ref().is_some_and(|it| it.proxy.is_some());
            net.protocol == Protocol::Tcp && (is_known_proxy || may_be_proxy) && !asked_for_another
        });
        // One program's connects to one place get the same verdict, so it does not matter which
        // gets which. Through a proxy whose request was not seen the place is unknown, and it does.
        let candidates = if direct.is_empty() && is_one_process(&proxied) {
            proxied
        } else {
            direct
        };
        candidates
            .into_iter()
            .min_by_key(|connect| connect.time.0.abs_diff(time.0))
    }

    /// The connection that an HTTP request went over, if only one process could have made it.
    fn connect_of_request(&mut self, to: &Net, time: Time) -> Option<&mut RecentConnect> {
        let fits = |connect: &&mut RecentConnect| {
            connect.time <= time + LOGGING_DELAY
                && time <= connect.process_ended + LOGGING_DELAY
                && match &connect.destination {
                    Some(destination) => is_same_endpoint(destination, to),
                    None => connect.is_to(to),
                }
        };
        let mut open: Vec<_> = self.connects.iter_mut().filter(fits).collect();
        // The supervisor's own connection to the real host has no verdict.
        super::calls::prefer(&mut open, |connect| connect.destination.is_some());
        if is_one_process(&open) {
            open.pop()
        } else {
            None
        }
    }
}

impl RecentConnect {
    fn is_to(&self, to: &Net) -> bool {
        let mut places = self.asked_for.iter().chain([&self.net]);
        places.any(|place| is_same_endpoint(place, to))
    }
}

fn is_named_by(policy: &Policy, process: &Process) -> bool {
    match (policy.pid, &policy.program) {
        (Some(pid), _) => pid == process.pid || Some(pid) == process.inner_pid,
        (None, Some(program)) => process.name() == Some(file_name(program)),
        (None, None) => true,
    }
}

fn is_one_process(connects: &[&mut RecentConnect]) -> bool {
    connects
        .windows(2)
        .all(|pair| pair[0].process.id == pair[1].process.id)
}

fn is_same_endpoint(a: &Net, b: &Net) -> bool {
    let is_same_host = match (&a.host, &b.host) {
        (Some(a), Some(b)) => a == b,
        (None, Some(name)) if name == "localhost" => a.address.is_some_and(|it| it.is_loopback()),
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

    fn joined(verdicts: &mut VerdictJoiner, policy: Policy, to: &str) -> Option<u32> {
        let mut event =
            Event::new(Time(1), Kind::PolicyDecision, Source::Openshell).with(|detail| {
                (detail.policy, detail.net) = (Some(policy), Some(Net::from_endpoint(to)))
            });
        verdicts.join(&mut event);
        event.process.map(|process| process.pid)
    }

    #[test]
    fn through_a_proxy_only_a_pid_tells_two_programs_apart() {
        let mut verdicts = VerdictJoiner::new();
        verdicts.learn_proxy(&Net::from_endpoint("10.200.0.1:3128"));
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
    fn through_a_proxy_the_host_tells_two_programs_apart() {
        let mut verdicts = VerdictJoiner::new();
        verdicts.learn_proxy(&Net::from_endpoint("10.200.0.1:3128"));
        for (pid, host) in [(101, "a.example:443"), (102, "b.example:443")] {
            verdicts.learn(&mut connect(pid, "/usr/bin/curl", "10.200.0.1:3128"));
            let mut destination = connect(pid, "/usr/bin/curl", host).with(|detail| {
                detail.net.as_mut().unwrap().proxy = "10.200.0.1:3128".parse().ok();
            });
            destination.kind = Kind::NetDestination;
            verdicts.learn(&mut destination);
        }
        let hosts = ["b.example:443", "c.example:443", "a.example:443"];
        let pids = hosts.map(|host| joined(&mut verdicts, curl_without_pid(), host));
        assert_eq!(pids, [Some(102), None, Some(101)]);
    }

    #[test]
    fn without_a_pid_the_program_and_the_place_must_fit() {
        let mut verdicts = VerdictJoiner::new();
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

    fn curl_without_pid() -> Policy {
        Policy {
            program: Some("/usr/bin/curl".into()),
            ..Policy::default()
        }
    }

    #[test]
    fn a_proxy_is_known_by_the_variables_on_any_port() {
        let mut verdicts = VerdictJoiner::new();
        verdicts.learn(&mut connect(1, "/usr/bin/curl", "10.200.0.1:8899"));
        assert_eq!(
            joined(&mut verdicts, curl_without_pid(), "a.example:443"),
            None
        );

        let servers = vec!["10.200.0.1:8899".into()];
        let proxy = Some(Arc::new(crate::event::Proxy {
            servers,
            except: Vec::new(),
        }));
        let mut exec = Event::new(Time(0), Kind::ProcessExec, Source::Kernel);
        exec.process = Some(Arc::new(Process {
            proxy,
            ..Process::default()
        }));
        verdicts.learn(&mut exec);
        assert_eq!(
            joined(&mut verdicts, curl_without_pid(), "a.example:443"),
            Some(1)
        );
    }

    #[test]
    fn a_verdict_whose_connect_was_pushed_out_leaves_a_gap() {
        let mut verdicts = VerdictJoiner::new();
        let verdict = Event::new(Time(1), Kind::PolicyDecision, Source::Openshell)
            .with(|detail| detail.net = Some(Net::from_endpoint("a.example:443")));
        for _ in 0..=CONNECTS_MAX {
            verdicts.stop_waiting_for(&verdict);
            verdicts.learn(&mut connect(1, "/bin/git", "198.18.0.2:443"));
        }
        assert!(verdicts.overflow.is_empty());
        verdicts.stop_waiting_for(&verdict);
        assert!(!verdicts.overflow.is_empty());
    }
}
