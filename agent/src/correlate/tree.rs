//! The process tree, and the call that each process is tied to.
//!
//! A tie is made when a process is forked or when it runs a call's command, and all that the process forks inherits
//! it, through exec, re-parenting and the call's return.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::calls::{self, Call, Calls};
use super::command::Digest;
use super::duty::Duty;
use super::exec::Exec;
use crate::event::{Cause, Certainty, Evidence, Process, ProcessId, Time};
use crate::source::ServerId;

/// More processes than this means that exits were lost. Those beyond it are unexplained.
const NODES_MAX: usize = 96 * 1024;
const ENDED_MAX: usize = 16 * 1024;
/// How many of one process's execs are kept for a call that is reported late.
const EXECS_MAX: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The first process: the agent, or its launcher.
    Command,
    Tap(ServerId),
    Server(ServerId),
    UnderServer(ServerId),
    Other,
}

impl Role {
    pub fn server(self) -> Option<ServerId> {
        match self {
            Role::Tap(server) | Role::Server(server) | Role::UnderServer(server) => Some(server),
            Role::Command | Role::Other => None,
        }
    }

    /// The rest serve many calls, and are never tied to one.
    fn can_be_tied(self) -> bool {
        matches!(self, Role::UnderServer(_) | Role::Other)
    }
}

#[derive(Debug)]
pub struct Tie {
    pub cause: Arc<Cause>,
    /// The calls that an ambiguous tie lies between.
    pub rivals: Vec<Arc<Call>>,
    /// The process had an id or ran a whole command, so nothing that it does later can move it to another call.
    pub is_final: bool,
    /// The calls whose commands it has run or, if it is not final, that have been run below it.
    pub wraps: Vec<Arc<Call>>,
}

impl Tie {
    fn new(calls: Vec<Arc<Call>>, evidence: Evidence) -> Option<Arc<Tie>> {
        let cause = calls::one_of(&calls, evidence)?;
        let rivals = if cause.certainty == Certainty::Ambiguous {
            calls.clone()
        } else {
            Vec::new()
        };
        let is_final = evidence != Evidence::SoleCall;
        Some(Arc::new(Tie {
            cause,
            rivals,
            is_final,
            wraps: if is_final { calls } else { Vec::new() },
        }))
    }
}

pub struct Node {
    pub born: Time,
    pub role: Role,
    pub duty: Duty,
    pub tie: Option<Arc<Tie>>,
    pub cwd: Option<Arc<str>>,
    parent: Option<ProcessId>,
    execs: Vec<Arc<Exec>>,
    /// The ids in its environment.
    ids: Vec<Digest>,
    /// Once it has had an event: the tie that the trail knows of.
    published: Option<Option<Arc<Cause>>>,
}

#[derive(Default)]
pub struct Tree {
    nodes: HashMap<ProcessId, Node>,
    /// Parents come before their children here.
    by_birth: BTreeSet<(Time, ProcessId)>,
    ended: VecDeque<(Time, ProcessId)>,
    /// The processes that are known to be taps, or the servers of bridges.
    taps: HashMap<ProcessId, Role>,
    command: Option<ProcessId>,
}

impl Tree {
    pub fn get(&self, id: ProcessId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    /// Returns when the tap was born, if it is in the tree already.
    pub fn add_tap(&mut self, tap: ProcessId, role: Role) -> Option<Time> {
        if self.taps.len() < NODES_MAX {
            self.taps.insert(tap, role);
        }
        self.get(tap).map(|node| node.born)
    }

    pub fn add(&mut self, process: &Process, born: Time, calls: &Calls) {
        if self.nodes.contains_key(&process.id) {
            // It left and came back, or the news of its fork was late.
            return self.ended.retain(|(_, id)| *id != process.id);
        }
        if self.nodes.len() >= NODES_MAX {
            return;
        }
        if !self.taps.contains_key(&process.id) {
            self.command.get_or_insert(process.id);
        }
        // Only a known parent is linked to, so the links cannot form a loop.
        let parent = process
            .parent
            .filter(|parent| self.nodes.contains_key(parent));
        let (cwd, duty, ids) = parent
            .and_then(|parent| self.get(parent))
            .map(|it| (it.cwd.clone(), it.duty, it.ids.clone()))
            .unwrap_or_default();
        // One that was running before its sandbox was found comes with its argv.
        let duty = process
            .argv
            .as_deref()
            .map_or(duty, |argv| duty.after_exec(argv));
        let cwd = process.cwd.as_deref().map(Arc::from).or(cwd);
        let node = Node {
            born,
            role: Role::Other,
            duty,
            tie: None,
            cwd,
            parent,
            execs: Vec::new(),
            ids,
            published: None,
        };
        self.nodes.insert(process.id, node);
        self.by_birth.insert((born, process.id));
        self.place(process.id, calls);
    }

    /// Returns the time from which ties have changed, if any have.
    pub fn exec(&mut self, process: &Process, time: Time, calls: &Calls) -> Option<Time> {
        if !self.nodes.contains_key(&process.id) {
            self.add(process, time, calls);
        }
        let node = self.nodes.get_mut(&process.id)?;
        let before = std::mem::discriminant(&node.duty);
        node.duty = node
            .duty
            .after_exec(process.argv.as_deref().unwrap_or_default());
        let changed_duty = (std::mem::discriminant(&node.duty) != before).then_some(node.born);
        let exec = Arc::new(Exec::new(
            process,
            time,
            node.cwd.as_deref(),
            &node.ids,
            node.duty,
        ));
        node.ids = process.env.values().map(|id| Digest::of_word(id)).collect();
        node.cwd = process.cwd.as_deref().map(Arc::from);
        if node.execs.len() < EXECS_MAX {
            node.execs.push(exec.clone());
        }
        self.weigh(process.id, &exec, calls).or(changed_duty)
    }

    pub fn end(&mut self, id: ProcessId, time: Time) {
        self.ended.push_back((time, id));
    }

    /// Works out again the ties of the processes born from `since` on. A call that starts or ends then cannot be the
    /// root of anything older.
    pub fn retie(&mut self, since: Time, calls: &Calls) {
        let mut steps: Vec<(Time, ProcessId, Option<Arc<Exec>>)> = Vec::new();
        for (id, node) in self.born_since(since) {
            steps.push((node.born, id, None));
            steps.extend(
                node.execs
                    .iter()
                    .map(|exec| (exec.time, id, Some(exec.clone()))),
            );
        }
        steps.sort_by_key(|(time, ..)| *time);
        for (_, id, _) in &steps {
            self.nodes.entry(*id).and_modify(|node| node.tie = None);
        }
        for (_, id, exec) in steps {
            match exec {
                None => self.place(id, calls),
                Some(exec) => drop(self.weigh(id, &exec, calls)),
            }
        }
    }

    pub fn mark_explained(&mut self, id: ProcessId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.published
                .get_or_insert_with(|| node.tie.as_ref().map(|tie| tie.cause.clone()));
        }
    }

    /// The processes that have events in the trail and have since got another tie, with its cause.
    pub fn take_retied(&mut self, since: Time) -> Vec<(ProcessId, Arc<Cause>)> {
        let mut retied = Vec::new();
        for (_, id) in self.by_birth.range((since, ProcessId::default())..) {
            if let Some(Node {
                tie,
                published: Some(published),
                ..
            }) = self.nodes.get_mut(id)
            {
                let cause = tie.as_ref().map(|tie| tie.cause.clone());
                if *published != cause {
                    retied.extend(cause.clone().map(|cause| (*id, cause)));
                    *published = cause;
                }
            }
        }
        retied
    }

    pub fn forget(&mut self, before: Time) {
        while let Some(&(end, id)) = self.ended.front()
            && (end < before || self.ended.len() > ENDED_MAX)
        {
            self.ended.pop_front();
            self.taps.remove(&id);
            if let Some(node) = self.nodes.remove(&id) {
                self.by_birth.remove(&(node.born, id));
            }
        }
    }

    fn born_since(&self, since: Time) -> impl Iterator<Item = (ProcessId, &Node)> {
        self.by_birth
            .range((since, ProcessId::default())..)
            .filter_map(|(_, id)| Some((*id, self.get(*id)?)))
    }

    /// The process, then its ancestors, as far as they can be tied to a call.
    fn chain(&self, id: ProcessId) -> impl Iterator<Item = (ProcessId, &Node)> {
        let step = |id: ProcessId| Some((id, self.get(id).filter(|node| node.role.can_be_tied())?));
        std::iter::successors(step(id), move |(_, node)| step(node.parent?))
    }

    /// Gives a process the role and the tie that it is born with.
    fn place(&mut self, id: ProcessId, calls: &Calls) {
        let Some(node) = self.get(id) else { return };
        let parent = node.parent.and_then(|parent| self.get(parent));
        let is_launching = |parent: &Node| {
            parent
                .execs
                .iter()
                .rfind(|exec| exec.time <= node.born)
                .is_some_and(|exec| exec.is_launcher)
        };
        let inherited = parent.and_then(|parent| parent.tie.clone());
        let typist = inherited
            .as_ref()
            .and_then(|tie| calls.terminals.typist(tie.cause.call.as_deref(), node.born));
        let inherited = typist
            .and_then(|call| Tie::new(vec![call], Evidence::Terminal))
            .or(inherited);
        // Anyone can claim to be a tap, so that claim frees no process from its call.
        let tapped = self.taps.get(&id).filter(|_| inherited.is_none());
        let role = match (tapped, parent.map(|parent| parent.role)) {
            (Some(role), _) => *role,
            (_, Some(Role::Tap(server))) => Role::Server(server),
            // A client may call before a launcher has started the real server, which must not be tied to that call.
            (_, Some(Role::Server(server)))
                if parent.is_some_and(is_launching) && !calls.has_answered(server, node.born) =>
            {
                Role::Server(server)
            }
            (_, Some(Role::Server(server) | Role::UnderServer(server))) => {
                Role::UnderServer(server)
            }
            _ if self.command == Some(id) => Role::Command,
            _ => Role::Other,
        };
        let tie = match role {
            Role::UnderServer(server) => inherited
                .or_else(|| Tie::new(calls.open_at(Some(server), node.born), Evidence::SoleCall)),
            Role::Other => inherited,
            _ => None,
        };
        self.nodes
            .entry(id)
            .and_modify(|node| (node.role, node.tie) = (role, tie));
    }

    /// Sees whether an exec tells which call its process belongs to.
    fn weigh(&mut self, id: ProcessId, exec: &Exec, calls: &Calls) -> Option<Time> {
        self.unmask(id, exec, calls);
        if self.get(id)?.tie.as_ref().is_some_and(|tie| tie.is_final) {
            return None;
        }
        let by_evidence = exec
            .evidence()
            .find_map(|evidence| self.by_evidence(id, exec, evidence, calls));
        let (root, tie) = by_evidence.or_else(|| self.by_place(id, exec))?;
        // What looks like a wrapper may be a worker that goes on to run other calls' commands.
        let mut wraps = self
            .get(root)?
            .tie
            .iter()
            .flat_map(|earlier| earlier.wraps.clone())
            .collect::<Vec<_>>();
        wraps.retain(|earlier| {
            root != id && tie.is_final && tie.wraps.iter().all(|call| call.id != earlier.id)
        });
        let is_shared = !wraps.is_empty();
        wraps.extend(tie.wraps.clone());
        let like = Tie::new(wraps.clone(), Evidence::Argv)
            .filter(|_| is_shared)
            .unwrap_or(tie.clone());
        let born = self.bind(
            root,
            Arc::new(Tie {
                cause: like.cause.clone(),
                rivals: like.rivals.clone(),
                is_final: false,
                wraps,
            }),
        );
        if tie.is_final {
            self.bind(id, tie);
        }
        born
    }

    /// What a launcher started is no server after all if it runs a call's command: the launcher was the server.
    fn unmask(&mut self, id: ProcessId, exec: &Exec, calls: &Calls) -> Option<()> {
        let node = self.get(id)?;
        let (Role::Server(server), Role::Server(_)) = (node.role, self.get(node.parent?)?.role)
        else {
            return None;
        };
        calls
            .open_at(Some(server), node.born)
            .iter()
            .find(|call| exec.runs(call))?;
        self.nodes.get_mut(&id)?.role = Role::UnderServer(server);
        Some(())
    }

    /// The highest ancestor that was forked while a call that fits was open: the root of its wrappers.
    fn by_evidence(
        &self,
        id: ProcessId,
        exec: &Exec,
        evidence: Evidence,
        calls: &Calls,
    ) -> Option<(ProcessId, Arc<Tie>)> {
        // An agent starts a search program directly. In a shell it is part of a command.
        let depth = if evidence == Evidence::Pattern {
            1
        } else {
            usize::MAX
        };
        let rooted = self.chain(id).take(depth).filter_map(|(root, node)| {
            let mut fitting = calls.open_at(node.role.server(), node.born);
            let evidence = exec.choose(&mut fitting, evidence);
            Some((root, Tie::new(fitting, evidence)?))
        });
        rooted.last()
    }

    /// Among overlapping calls, the only one that names where the program works.
    fn by_place(&self, id: ProcessId, exec: &Exec) -> Option<(ProcessId, Arc<Tie>)> {
        let tie = self
            .get(id)?
            .tie
            .as_ref()
            .filter(|tie| !tie.rivals.is_empty())?;
        let mut causes = exec
            .places
            .iter()
            .filter_map(|place| calls::named_among(&tie.rivals, place, None));
        let cause = causes
            .next()
            .filter(|first| causes.all(|other| other == *first))?;
        let shares_tie = |node: &Node| {
            node.tie
                .as_ref()
                .is_some_and(|other| Arc::ptr_eq(other, tie))
        };
        let (root, _) = self
            .chain(id)
            .take_while(|(_, node)| shares_tie(node))
            .last()?;
        Some((
            root,
            Arc::new(Tie {
                cause,
                rivals: Vec::new(),
                is_final: false,
                wraps: Vec::new(),
            }),
        ))
    }

    /// Ties a process and its descendants, but for those that have run a command of their own.
    fn bind(&mut self, root: ProcessId, tie: Arc<Tie>) -> Option<Time> {
        let born = self.get(root)?.born;
        let mut family = HashSet::from_iter([root]);
        for (id, node) in self.born_since(born) {
            let is_free =
                node.role.can_be_tied() && !node.tie.as_ref().is_some_and(|tie| tie.is_final);
            if is_free && node.parent.is_some_and(|parent| family.contains(&parent)) {
                family.insert(id);
            }
        }
        for id in family {
            self.nodes
                .entry(id)
                .and_modify(|node| node.tie = Some(tie.clone()));
        }
        Some(born)
    }
}
