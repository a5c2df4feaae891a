//! Learns a baseline from one or more trails.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};

use super::item::without_port;
use super::{Baseline, BaselineItem, ItemExtractor, ItemKind, Rate, RateMeter, names};
use crate::event::text::file_name;
use crate::event::{Event, File, Kind};
use crate::findings::patterns;

/// A folder with more than this many entries is listed as a whole.
pub const ENTRIES_LISTED_MAX: usize = 8;
const ITEMS_MAX: usize = 1_000_000;
/// The kernel hands out ports from here up.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Default)]
pub struct BaselineLearner {
    globs: BTreeMap<ItemKind, BTreeSet<String>>,
    /// Credentials and start-up files, which no wildcard covers.
    sensitive: BTreeSet<(ItemKind, String)>,
    rates: BTreeMap<Rate, u64>,
    trail: TrailInProgress,
}

/// The state for the trail that is being read.
#[derive(Default)]
struct TrailInProgress {
    extractor: ItemExtractor,
    meter: RateMeter,
    items: HashSet<BaselineItem>,
    created: HashMap<String, CreatedPath>,
}

#[derive(Clone, Copy)]
struct CreatedPath {
    is_folder: bool,
    is_removed: bool,
}

impl BaselineLearner {
    pub fn observe(&mut self, event: &Event) -> Result<()> {
        let trail = &mut self.trail;
        trail.meter.count(event);
        trail.items.extend(trail.extractor.item(event));
        ensure!(
            trail.items.len() <= ITEMS_MAX,
            "it has over a million different paths and hosts; learn from a shorter run"
        );
        if let Some(file) = &event.file
            && event.error.is_none()
            && !event.routine
        {
            trail.track_created(event.kind, file);
        }
        Ok(())
    }

    pub fn end_trail(&mut self) {
        let trail = std::mem::take(&mut self.trail);
        for rate in Rate::ALL {
            let peak = trail.meter.peaks.get(&rate).copied().unwrap_or(0);
            let highest = self.rates.entry(rate).or_default();
            *highest = peak.max(*highest);
        }
        for BaselineItem {
            kind,
            text,
            is_sensitive,
        } in &trail.items
        {
            let glob = match kind {
                _ if *is_sensitive => {
                    self.sensitive.insert((*kind, names::generalise(text)));
                    continue;
                }
                ItemKind::Host | ItemKind::Denied | ItemKind::Name
                    if !text.starts_with(['/', '.', '~', '@']) =>
                {
                    host_glob(text)
                }
                _ => trail.path_glob(text, *kind),
            };
            self.globs.entry(*kind).or_default().insert(glob);
        }
    }

    pub fn finish(mut self) -> Result<Baseline> {
        let mut take = |kind: ItemKind| self.globs.remove(&kind).unwrap_or_default();
        let programs = take(ItemKind::Program);
        let mut hosts = take(ItemKind::Host);
        let denied = take(ItemKind::Denied);
        let names = take(ItemKind::Name);
        let writes = fold(take(ItemKind::Write));
        let mut reads = take(ItemKind::Read);
        let reached: HashSet<String> = hosts
            .iter()
            .map(|host| without_port(host).to_owned())
            .collect();
        hosts.extend(names.into_iter().filter(|name| !reached.contains(name)));
        remove_writable(&mut reads, &writes)?;
        let with_sensitive = |mut globs: BTreeSet<String>, wanted: ItemKind| {
            for (kind, glob) in &self.sensitive {
                if *kind == wanted {
                    globs.insert(glob.clone());
                }
            }
            Vec::from_iter(globs)
        };
        Ok(Baseline {
            version: Baseline::VERSION,
            server_names: true,
            programs: programs.into_iter().collect(),
            hosts: hosts.into_iter().collect(),
            denied: denied.into_iter().collect(),
            reads: with_sensitive(fold(reads), ItemKind::Read),
            writes: with_sensitive(writes, ItemKind::Write),
            rates: self.rates,
        })
    }
}

/// What may be written may be read, so such reads need no entry.
fn remove_writable(reads: &mut BTreeSet<String>, writes: &BTreeSet<String>) -> Result<()> {
    let writable = patterns::compile(writes, true)?;
    reads.retain(|read| {
        let is_literal = !read.contains(['*', '?', '[']);
        let is_covered = writes.contains(read)
            || (is_literal && writable.is_match(read))
            || prefixes(read).any(|folder| writes.contains(&format!("{folder}/**")));
        !is_covered
    });
    Ok(())
}

/// Each folder above a path, outermost first, and then the path itself.
fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/')
        .map(|(slash, _)| &path[..slash])
        .chain([path])
}

impl TrailInProgress {
    /// Tracks which paths the run created, and whether it removed them again.
    fn track_created(&mut self, kind: Kind, file: &File) {
        let path = self.extractor.portable_path(&file.path);
        if matches!(kind, Kind::FileDelete | Kind::FileRename) {
            let Some(created) = self.created.get_mut(&path) else {
                return;
            };
            let before = *created;
            created.is_removed = true;
            if before.is_folder
                && let Some(to) = &file.to
            {
                self.created
                    .insert(self.extractor.portable_path(to), before);
            }
        } else if file.created || kind == Kind::FileMkdir {
            let created = CreatedPath {
                is_folder: kind == Kind::FileMkdir,
                is_removed: false,
            };
            self.created.insert(path, created);
        }
    }

    /// A folder that the run created is covered as a whole, but programs in it keep their names.
    fn path_glob(&self, path: &str, kind: ItemKind) -> String {
        let Some((root, created)) = prefixes(path).find_map(|it| self.created.get_key_value(it))
        else {
            return names::generalise(path);
        };
        let Some((folder, name)) = root.rsplit_once('/') else {
            return names::generalise(path);
        };
        let is_scratch = matches!(file_name(folder), "tmp" | "shm");
        let root_glob = if created.is_removed || is_scratch {
            let name = names::temporary_glob(name, is_scratch);
            format!("{}/{name}", names::generalise(folder))
        } else {
            names::generalise(root)
        };
        if !created.is_folder && root == path {
            root_glob
        } else if kind == ItemKind::Program {
            format!("{root_glob}/**/{}", names::generalise(file_name(path)))
        } else {
            format!("{root_glob}/**")
        }
    }
}

fn host_glob(host: &str) -> String {
    let port = host
        .rsplit_once(':')
        .and_then(|(_, port)| port.parse::<u16>().ok());
    let is_local =
        host.starts_with("127.") || host.starts_with("[::1]") || host.starts_with("localhost:");
    if is_local && port.is_some_and(|port| port >= FIRST_EPHEMERAL_PORT) {
        globset::escape(without_port(host)) + ":*"
    } else {
        globset::escape(host)
    }
}

/// Replaces the entries of a full folder with `folder/**`, deepest first. Never does so for a
/// top-level folder, a home folder or the working folder.
fn fold(mut globs: BTreeSet<String>) -> BTreeSet<String> {
    let depths = globs.iter().map(|glob| glob.matches('/').count());
    for level in (1..depths.max().unwrap_or(0)).rev() {
        let mut by_folder = BTreeMap::<String, Vec<String>>::new();
        for glob in &globs {
            if let Some((slash, _)) = glob.match_indices('/').nth(level) {
                let folder = glob[..slash].to_owned();
                by_folder.entry(folder).or_default().push(glob.clone());
            }
        }
        for (folder, entries) in by_folder {
            let whole = format!("{folder}/**");
            let is_top_level = level == 1 && folder.starts_with('/');
            if entries.contains(&whole) || (entries.len() > ENTRIES_LISTED_MAX && !is_top_level) {
                for glob in entries.iter().chain([&folder]) {
                    globs.remove(glob);
                }
                globs.insert(whole);
            }
        }
    }
    fold_by_extension(globs)
}

/// In the folders that [`fold`] leaves, replaces many files of one extension with `*.ext`.
fn fold_by_extension(globs: BTreeSet<String>) -> BTreeSet<String> {
    let mut counts = HashMap::<String, usize>::default();
    for wildcard in globs.iter().filter_map(|glob| extension_glob(glob)) {
        *counts.entry(wildcard).or_default() += 1;
    }
    let mut folded = BTreeSet::new();
    for glob in globs {
        match extension_glob(&glob) {
            Some(wildcard) if counts[&wildcard] > ENTRIES_LISTED_MAX => folded.insert(wildcard),
            _ => folded.insert(glob),
        };
    }
    folded
}

fn extension_glob(glob: &str) -> Option<String> {
    let (folder, name) = glob.rsplit_once('/')?;
    let (stem, extension) = name.rsplit_once('.')?;
    if stem.is_empty() {
        return None;
    }
    Some(format!("{folder}/*.{extension}"))
}
