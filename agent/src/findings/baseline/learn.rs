//! From trails to a baseline.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};

use super::item::without_port;
use super::{Baseline, BaselineItem, ItemExtractor, ItemKind, Rate, RateMeter, names};
use crate::event::text::file_name;
use crate::event::{Event, Kind};
use crate::findings::{patterns, rules};

/// A folder with more than this many entries is listed as a whole.
const ENTRIES_LISTED_MAX: usize = 8;
const ITEMS_MAX: usize = 1_000_000;
/// The kernel hands out ports from here up.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Default)]
pub struct Learner {
    globs: BTreeMap<ItemKind, BTreeSet<String>>,
    /// Credentials and start-up files, which no wildcard covers.
    sensitive: BTreeSet<(ItemKind, String)>,
    rates: BTreeMap<Rate, u64>,
    trail: TrailInProgress,
}

/// What is known of the trail that is being read.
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
    is_gone: bool,
}

impl Learner {
    pub fn see(&mut self, event: &Event) -> Result<()> {
        let TrailInProgress {
            extractor,
            meter,
            items,
            created,
        } = &mut self.trail;
        meter.count(event);
        items.extend(extractor.item(event));
        ensure!(
            items.len() <= ITEMS_MAX,
            "it has over a million different paths and hosts; learn from a shorter run"
        );
        let Some(file) = event
            .file
            .as_ref()
            .filter(|_| event.error.is_none() && !event.routine)
        else {
            return Ok(());
        };
        let path = extractor.portable_path(&file.path);
        match event.kind {
            Kind::FileDelete | Kind::FileRename => {
                let was = created.get_mut(&path).map(|created| {
                    std::mem::replace(
                        created,
                        CreatedPath {
                            is_gone: true,
                            ..*created
                        },
                    )
                });
                created.extend(
                    file.to
                        .as_ref()
                        .map(|to| extractor.portable_path(to))
                        .zip(was.filter(|was| was.is_folder)),
                );
            }
            kind if file.created || kind == Kind::FileMkdir => {
                created.insert(
                    path,
                    CreatedPath {
                        is_folder: kind == Kind::FileMkdir,
                        is_gone: false,
                    },
                );
            }
            _ => {}
        }
        Ok(())
    }

    pub fn end_trail(&mut self) {
        let trail = std::mem::take(&mut self.trail);
        for rate in Rate::ALL {
            let peak = self.rates.entry(rate).or_default();
            *peak = trail
                .meter
                .peaks
                .get(&rate)
                .copied()
                .unwrap_or(0)
                .max(*peak);
        }
        for BaselineItem { kind, text } in &trail.items {
            let glob = match kind {
                ItemKind::Read | ItemKind::Write
                    if rules::is_sensitive(text, *kind == ItemKind::Write) =>
                {
                    self.sensitive.insert((*kind, names::generalise(text)));
                    continue;
                }
                ItemKind::Host | ItemKind::Name if !text.starts_with(['/', '.', '~', '@']) => {
                    host_glob(text)
                }
                _ => trail.path_glob(text, *kind),
            };
            self.globs.entry(*kind).or_default().insert(glob);
        }
    }

    pub fn finish(mut self) -> Result<Baseline> {
        let mut take = |kind: ItemKind| self.globs.remove(&kind).unwrap_or_default();
        let (programs, mut hosts, names) = (
            take(ItemKind::Program),
            take(ItemKind::Host),
            take(ItemKind::Name),
        );
        let (writes, mut reads) = (fold(take(ItemKind::Write)), take(ItemKind::Read));
        let reached: HashSet<String> = hosts
            .iter()
            .map(|host| without_port(host).to_owned())
            .collect();
        hosts.extend(names.into_iter().filter(|name| !reached.contains(name)));
        let writable = patterns::compile(&writes, true)?;
        let is_in_written_folder = |read: &str| {
            let mut ends = read
                .match_indices('/')
                .map(|(at, _)| at)
                .chain([read.len()]);
            ends.any(|end| writes.contains(&format!("{}/**", &read[..end])))
        };
        reads.retain(|read| {
            !writes.contains(read)
                && (read.contains(['*', '?', '[']) || !writable.is_match(read))
                && !is_in_written_folder(read)
        });
        let with_sensitive = |mut globs: BTreeSet<String>, wanted: ItemKind| {
            globs.extend(
                self.sensitive
                    .iter()
                    .filter(|(kind, _)| *kind == wanted)
                    .map(|(_, glob)| glob.clone()),
            );
            Vec::from_iter(globs)
        };
        Ok(Baseline {
            version: Baseline::VERSION,
            programs: programs.into_iter().collect(),
            hosts: hosts.into_iter().collect(),
            reads: with_sensitive(fold(reads), ItemKind::Read),
            writes: with_sensitive(writes, ItemKind::Write),
            rates: self.rates,
        })
    }
}

impl TrailInProgress {
    /// Whatever is in a folder that the run made is the run's own, though each program in it is still named.
    fn path_glob(&self, path: &str, kind: ItemKind) -> String {
        let mut ends = path
            .match_indices('/')
            .map(|(at, _)| at)
            .chain([path.len()]);
        let Some((end, created)) =
            ends.find_map(|end| Some((end, self.created.get(&path[..end])?)))
        else {
            return names::generalise(path);
        };
        let Some((folder, name)) = path[..end].rsplit_once('/') else {
            return names::generalise(path);
        };
        let is_scratch = matches!(file_name(folder), "tmp" | "shm");
        let top = match created.is_gone || is_scratch {
            true => format!(
                "{}/{}",
                names::generalise(folder),
                names::temporary_glob(name, is_scratch)
            ),
            false => names::generalise(&path[..end]),
        };
        let rest = match (created.is_folder || end < path.len(), kind) {
            (true, ItemKind::Program) => format!("/**/{}", names::generalise(file_name(path))),
            (true, _) => "/**".into(),
            (false, _) => String::new(),
        };
        top + &rest
    }
}

fn host_glob(host: &str) -> String {
    let port = host
        .rsplit_once(':')
        .and_then(|(_, port)| port.parse::<u16>().ok());
    let is_local =
        host.starts_with("127.") || host.starts_with("[::1]") || host.starts_with("localhost:");
    match port.filter(|port| is_local && *port >= FIRST_EPHEMERAL_PORT) {
        Some(_) => globset::escape(without_port(host)) + ":*",
        None => globset::escape(host),
    }
}

/// Lists a crowded folder as a whole, from the deepest up; but never a root, a home or the working folder.
fn fold(mut globs: BTreeSet<String>) -> BTreeSet<String> {
    let depth = |glob: &str| glob.matches('/').count();
    for level in (1..globs.iter().map(|glob| depth(glob)).max().unwrap_or(0)).rev() {
        let folder_of = |glob: &str| {
            glob.match_indices('/')
                .nth(level)
                .map(|(at, _)| glob[..at].to_owned())
        };
        let mut by_folder = BTreeMap::<String, Vec<String>>::new();
        for glob in &globs {
            folder_of(glob)
                .into_iter()
                .for_each(|it| by_folder.entry(it).or_default().push(glob.clone()));
        }
        for (folder, inside) in by_folder {
            let whole = format!("{folder}/**");
            if inside.contains(&whole)
                || (inside.len() > ENTRIES_LISTED_MAX && (level > 1 || !folder.starts_with('/')))
            {
                inside
                    .iter()
                    .chain([&folder])
                    .for_each(|glob| _ = globs.remove(glob));
                globs.insert(whole);
            }
        }
    }
    fold_by_extension(globs)
}

/// In the folders that are never listed whole, many files of one sort are.
fn fold_by_extension(globs: BTreeSet<String>) -> BTreeSet<String> {
    let extension_glob = |glob: &String| {
        let (folder, name) = glob.rsplit_once('/')?;
        Some(format!(
            "{folder}/*.{}",
            name.rsplit_once('.')
                .filter(|(stem, _)| !stem.is_empty())?
                .1
        ))
    };
    let mut counts = HashMap::<String, usize>::default();
    globs
        .iter()
        .filter_map(extension_glob)
        .for_each(|kind| *counts.entry(kind).or_default() += 1);
    globs
        .iter()
        .map(|glob| {
            extension_glob(glob)
                .filter(|kind| counts.get(kind) > Some(&ENTRIES_LISTED_MAX))
                .unwrap_or(glob.clone())
        })
        .collect()
}
