//! From trails to a baseline.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};

use super::item::without_port;
use super::{Baseline, Item, Meter, Observer, Rate, Sort, names};
use crate::event::text::file_name;
use crate::event::{Event, Kind};
use crate::findings::{patterns, rules};

/// A folder with more than this many entries is listed as a whole.
const CROWD: usize = 8;
const ITEMS_MAX: usize = 1_000_000;
/// The kernel hands out ports from here up.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Default)]
pub struct Learner {
    globs: BTreeMap<Sort, BTreeSet<String>>,
    /// Credentials and start-up files, which no wildcard covers.
    sensitive: BTreeSet<(Sort, String)>,
    rates: BTreeMap<Rate, u64>,
    trail: Trail,
}

/// What is known of the trail that is being read.
#[derive(Default)]
struct Trail {
    observer: Observer,
    meter: Meter,
    items: HashSet<Item>,
    made: HashMap<String, Made>,
}

#[derive(Clone, Copy)]
struct Made {
    is_folder: bool,
    is_gone: bool,
}

impl Learner {
    pub fn see(&mut self, event: &Event) -> Result<()> {
        let Trail {
            observer,
            meter,
            items,
            made,
        } = &mut self.trail;
        meter.count(event);
        items.extend(observer.item(event));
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
        let path = observer.anchor(&file.path);
        match event.kind {
            Kind::FileDelete | Kind::FileRename => {
                let was = made.get_mut(&path).map(|made| {
                    std::mem::replace(
                        made,
                        Made {
                            is_gone: true,
                            ..*made
                        },
                    )
                });
                made.extend(
                    file.to
                        .as_ref()
                        .map(|to| observer.anchor(to))
                        .zip(was.filter(|was| was.is_folder)),
                );
            }
            kind if file.created || kind == Kind::FileMkdir => {
                made.insert(
                    path,
                    Made {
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
        for Item { sort, text } in &trail.items {
            let glob = match sort {
                Sort::Read | Sort::Write if rules::is_sensitive(text, *sort == Sort::Write) => {
                    self.sensitive.insert((*sort, names::generalise(text)));
                    continue;
                }
                Sort::Host | Sort::Name if !text.starts_with(['/', '.', '~', '@']) => of_host(text),
                _ => trail.of_path(text, *sort),
            };
            self.globs.entry(*sort).or_default().insert(glob);
        }
    }

    pub fn finish(mut self) -> Result<Baseline> {
        let mut take = |sort: Sort| self.globs.remove(&sort).unwrap_or_default();
        let (programs, mut hosts, names) =
            (take(Sort::Program), take(Sort::Host), take(Sort::Name));
        let (writes, mut reads) = (fold(take(Sort::Write)), take(Sort::Read));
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
        let with_sensitive = |mut globs: BTreeSet<String>, wanted: Sort| {
            globs.extend(
                self.sensitive
                    .iter()
                    .filter(|(sort, _)| *sort == wanted)
                    .map(|(_, glob)| glob.clone()),
            );
            Vec::from_iter(globs)
        };
        Ok(Baseline {
            version: Baseline::VERSION,
            programs: programs.into_iter().collect(),
            hosts: hosts.into_iter().collect(),
            reads: with_sensitive(fold(reads), Sort::Read),
            writes: with_sensitive(writes, Sort::Write),
            rates: self.rates,
        })
    }
}

impl Trail {
    /// Whatever is in a folder that the run made is the run's own, though each program in it is still named.
    fn of_path(&self, path: &str, sort: Sort) -> String {
        let mut ends = path
            .match_indices('/')
            .map(|(at, _)| at)
            .chain([path.len()]);
        let Some((end, made)) = ends.find_map(|end| Some((end, self.made.get(&path[..end])?)))
        else {
            return names::generalise(path);
        };
        let Some((folder, name)) = path[..end].rsplit_once('/') else {
            return names::generalise(path);
        };
        let is_scratch = matches!(file_name(folder), "tmp" | "shm");
        let top = match made.is_gone || is_scratch {
            true => format!(
                "{}/{}",
                names::generalise(folder),
                names::of_temporary(name, is_scratch)
            ),
            false => names::generalise(&path[..end]),
        };
        let rest = match (made.is_folder || end < path.len(), sort) {
            (true, Sort::Program) => format!("/**/{}", names::generalise(file_name(path))),
            (true, _) => "/**".into(),
            (false, _) => String::new(),
        };
        top + &rest
    }
}

fn of_host(host: &str) -> String {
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
        let mut crowds = BTreeMap::<String, Vec<String>>::new();
        for glob in &globs {
            folder_of(glob)
                .into_iter()
                .for_each(|it| crowds.entry(it).or_default().push(glob.clone()));
        }
        for (folder, inside) in crowds {
            let whole = format!("{folder}/**");
            if inside.contains(&whole)
                || (inside.len() > CROWD && (level > 1 || !folder.starts_with('/')))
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
    let sort_of = |glob: &String| {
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
        .filter_map(sort_of)
        .for_each(|sort| *counts.entry(sort).or_default() += 1);
    globs
        .iter()
        .map(|glob| {
            sort_of(glob)
                .filter(|sort| counts.get(sort) > Some(&CROWD))
                .unwrap_or(glob.clone())
        })
        .collect()
}
