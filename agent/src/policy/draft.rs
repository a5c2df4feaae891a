//! The least that lets the recorded work run again, in no particular format.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::grants::{self, PathGrants};
use super::needs::{Destination, NeededAccess, ObservedAccess, SandboxPlaces, WriteKind};
use super::places::is_credential_file;
use super::reasons::GrantReasons;
use crate::model::paths::is_within;

const RULES_MAX: usize = 100_000;
const OMISSIONS_MAX: usize = 10_000;
const WAS_DENIED: &str = "it was denied";

#[derive(Clone, Debug, Default)]
pub struct HostGrant {
    pub reasons: GrantReasons,
    pub programs: BTreeSet<Arc<str>>,
    pub addresses: BTreeSet<IpAddr>,
    /// Some connection spoke neither HTTP, TLS nor SOCKS, so its program may ignore a proxy.
    pub may_ignore_proxy: bool,
}

/// Something that the work used, and that the draft does not allow.
#[derive(Clone, Debug)]
pub struct OmittedAccess {
    pub why: String,
    pub reasons: GrantReasons,
    /// It raised a finding, so it is to be denied even inside what is allowed.
    pub is_harmful: bool,
}

#[derive(Default)]
pub struct PolicyDraft {
    /// Those of the last trail.
    pub places: SandboxPlaces,
    pub reads: PathGrants,
    pub writes: PathGrants,
    /// The credentials that the work read without raising a finding.
    pub credentials: BTreeMap<Arc<str>, GrantReasons>,
    pub hosts: BTreeMap<Destination, HostGrant>,
    pub sockets: BTreeMap<String, GrantReasons>,
    pub omissions: BTreeMap<NeededAccess, OmittedAccess>,
    /// The paths in a repository's `.git` that were written. Some sandboxes protect that apart.
    pub git_writes: BTreeMap<String, GrantReasons>,
    /// The written places that sandbox-runtime protects, whatever its rules say.
    pub protected_writes: BTreeMap<String, GrantReasons>,
    /// What the format's reader should know, each as one sentence.
    pub notes: BTreeSet<String>,
}

impl PolicyDraft {
    /// Call this for all findings before the first [`Draft::add`].
    pub fn withhold(&mut self, need: NeededAccess, rule: &str) {
        self.omissions.entry(need).or_insert(OmittedAccess {
            why: format!("it raised the finding {rule}"),
            reasons: GrantReasons::default(),
            is_harmful: true,
        });
    }

    pub fn add(
        &mut self,
        trail: usize,
        found: &ObservedAccess,
        places: &SandboxPlaces,
    ) -> Result<()> {
        let is_withheld = self
            .omissions
            .get(&found.need)
            .is_some_and(|it| it.is_harmful);
        let reasons = match &found.need {
            need if is_withheld || found.was_denied => self.omit(need, WAS_DENIED),
            NeededAccess::Read(path) => self.add_read(path, trail, found, places),
            NeededAccess::Write(path) => self.add_write(path, trail, found, places),
            NeededAccess::Connect(destination) => self.add_host(destination, found),
            NeededAccess::UnixSocket(path) => Some(self.sockets.entry(path.clone()).or_default()),
        };
        if let Some(reasons) = reasons {
            reasons.add(trail, found.cause.as_deref(), found.program.as_deref());
        }
        let size = self.reads.by_path.len()
            + self.writes.by_path.len()
            + self.hosts.len()
            + self.sockets.len();
        ensure!(
            size <= RULES_MAX,
            "it would need over {RULES_MAX} rules; draft from a shorter run"
        );
        Ok(())
    }

    /// Drops what turned out to be covered by something else.
    pub fn finish(&mut self, places: SandboxPlaces) {
        self.places = places;
        let PolicyDraft {
            reads,
            writes,
            hosts,
            ..
        } = self;
        reads
            .by_path
            .retain(|path, _| writes.covering(path).is_none());
        self.omissions.retain(|need, omission| match need {
            _ if omission.is_harmful => true,
            NeededAccess::Read(path) => {
                reads.covering(path).or(writes.covering(path)).is_none()
                    || omission.why == WAS_DENIED
            }
            NeededAccess::Write(path) => {
                writes.covering(path) != Some(path) || omission.why != WAS_DENIED
            }
            _ => true,
        });
        // A proxy's verdict may be logged apart from the request that the probes saw.
        hosts.retain(|destination, _| {
            !self
                .omissions
                .contains_key(&NeededAccess::Connect(destination.clone()))
        });
    }

    /// Notes that a format has no way to allow something.
    pub fn cannot_express(&mut self, need: NeededAccess, reasons: &GrantReasons, why: &str) {
        let omission = OmittedAccess {
            why: why.to_owned(),
            reasons: reasons.clone(),
            is_harmful: false,
        };
        self.omissions.entry(need).or_insert(omission);
    }

    /// The harmful reads and writes, each by its path and whether it is a write.
    pub fn harmful_paths(&self) -> Vec<(Arc<str>, bool)> {
        let mut paths = Vec::new();
        for (need, _) in self.omissions.iter().filter(|(_, it)| it.is_harmful) {
            match need {
                NeededAccess::Read(path) => paths.push((path.clone(), false)),
                NeededAccess::Write(path) => paths.push((path.clone(), true)),
                _ => {}
            }
        }
        paths.retain(|(path, _)| grants::is_writable_text(path));
        paths
    }

    /// The usual credentials of a home, less those that the work needs. Each starts with `~`.
    pub fn credentials_to_deny(&self) -> Vec<String> {
        let is_needed = |place: &String| {
            let place = self.places.resolve(place);
            self.credentials.contains_key(&*place)
        };
        let places = SandboxPlaces::credentials_in_home().into_iter();
        places
            .map(|place| format!("~{place}"))
            .filter(|place| !is_needed(place))
            .collect()
    }

    /// `None` if there are too many omissions to keep.
    fn omit(&mut self, need: &NeededAccess, why: &str) -> Option<&mut GrantReasons> {
        if self.omissions.len() >= OMISSIONS_MAX && !self.omissions.contains_key(need) {
            self.notes.insert(format!(
                "more than {OMISSIONS_MAX} things were left out, and only those are listed"
            ));
            return None;
        }
        let new = || OmittedAccess {
            why: why.to_owned(),
            reasons: GrantReasons::default(),
            is_harmful: false,
        };
        Some(
            &mut self
                .omissions
                .entry(need.clone())
                .or_insert_with(new)
                .reasons,
        )
    }

    fn add_read(
        &mut self,
        path: &Arc<str>,
        trail: usize,
        found: &ObservedAccess,
        places: &SandboxPlaces,
    ) -> Option<&mut GrantReasons> {
        if !found.is_inexact && is_credential_file(path) && grants::is_writable_text(path) {
            let reasons = self.credentials.entry(path.clone()).or_default();
            reasons.add(trail, found.cause.as_deref(), found.program.as_deref());
        }
        if self.writes.covering(path).is_some() {
            return None;
        }
        if let Some(covering) = self.reads.covering(path) {
            return Some(&mut self.reads.by_path.get_mut(covering)?.reasons);
        }
        match exact(grants::path_to_read(path, found, places), path, found) {
            Ok(chosen) => Some(&mut self.reads.add(chosen, places).reasons),
            Err(why) => self.omit(&found.need, why),
        }
    }

    fn add_write(
        &mut self,
        path: &str,
        trail: usize,
        found: &ObservedAccess,
        places: &SandboxPlaces,
    ) -> Option<&mut GrantReasons> {
        if let Some(at) = path.find("/.git/")
            && found
                .new_folder
                .as_ref()
                .is_none_or(|folder| folder.len() > at + "/.git".len())
        {
            let entry = path[at + "/.git/".len()..]
                .split('/')
                .next()
                .unwrap_or_default();
            let entry = entry.trim_end_matches(".lock");
            let entry = if matches!(entry, "config" | "hooks") {
                entry
            } else {
                ""
            };
            let place = format!("{}/.git/{entry}", &path[..at]);
            let reasons = self
                .git_writes
                .entry(place.trim_end_matches('/').into())
                .or_default();
            reasons.add(trail, found.cause.as_deref(), found.program.as_deref());
        }
        if path.contains("/.")
            && let Some(place) = places.protected_place(path, found.new_folder.as_deref())
        {
            let reasons = self.protected_writes.entry(place.into()).or_default();
            reasons.add(trail, found.cause.as_deref(), found.program.as_deref());
        }
        // To delete or to replace a path, its folder must be writable.
        let needed = if found.write == WriteKind::Replace {
            super::places::parent(path)
        } else {
            path
        };
        if let Some(covering) = self.writes.covering(needed) {
            return Some(&mut self.writes.by_path.get_mut(covering)?.reasons);
        }
        if is_within(path, "/proc") || is_within(path, "/dev/pts") {
            return None;
        }
        match exact(grants::path_to_write(path, found, places), path, found) {
            Ok(chosen) => {
                let is_new = found
                    .new_folder
                    .as_ref()
                    .is_some_and(|folder| is_within(chosen, folder))
                    || (chosen == path && found.write == WriteKind::Create);
                let grant = self.writes.add(chosen, places);
                grant.must_be_made = is_new;
                Some(&mut grant.reasons)
            }
            Err(why) => {
                if found.write == WriteKind::Replace {
                    self.writes.remove_if_new(path);
                }
                self.omit(&found.need, why)
            }
        }
    }

    fn add_host(
        &mut self,
        destination: &Destination,
        found: &ObservedAccess,
    ) -> Option<&mut GrantReasons> {
        if !destination.is_plain() {
            return self.omit(&found.need, "it is no valid name of a host");
        }
        if !found.is_tcp {
            return self.omit(&found.need, "the sandboxes pass only TCP");
        }
        if destination.is_loopback() {
            return self.omit(
                &found.need,
                "a sandbox has a loopback of its own, and cannot reach the host's",
            );
        }
        let grant = self.hosts.entry(destination.clone()).or_default();
        grant.programs.extend(found.program.clone());
        grant.addresses.extend(found.address);
        grant.may_ignore_proxy |= !found.can_use_proxy;
        Some(&mut grant.reasons)
    }
}

/// Refuses a chosen path that a policy could not name.
fn exact<'a>(
    chosen: Result<&'a str, &'static str>,
    path: &str,
    found: &ObservedAccess,
) -> Result<&'a str, &'static str> {
    let chosen = chosen?;
    let is_altered = found.is_inexact && (chosen == path || chosen.contains('\\'));
    if is_altered || !grants::is_writable_text(chosen) {
        return Err("its name cannot be written in a policy");
    }
    Ok(chosen)
}
