//! Making trails from existing logs. Reading, merging and writing each have a thread, and memory
//! use does not grow with the logs.

mod input;
mod open_input;
mod renumber;
mod seen_keys;
mod trail;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::{Result, anyhow, ensure};
use indicatif::ProgressBar;

pub use self::input::{ImportInputs, ImportTotals};
pub use self::trail::ImportSummary;
use self::trail::ImportTrail;
use crate::data_dir::DataDir;
use crate::source::Claim;

const TRAILS_MAX: usize = 200;

pub struct ImportDestination {
    pub folder: DataDir,
    /// Everything goes to the one trail of this name.
    pub name: Option<String>,
    /// The files and folders that were given. The first names the trail of records that name no
    /// sandbox.
    pub origins: Vec<PathBuf>,
    pub keeps_prompts: bool,
    pub file_bodies: crate::trail::FileBodies,
}

pub fn import(
    inputs: ImportInputs,
    destination: &ImportDestination,
    bar: &ProgressBar,
) -> Result<(Vec<ImportSummary>, ImportTotals)> {
    let mut importer = Importer {
        destination,
        trails: BTreeMap::new(),
        keeps_coverage: destination.name.is_none() || inputs.len() == 1,
    };
    let (sender, batches) = mpsc::sync_channel::<Vec<Claim>>(1);
    let bar = bar.clone();
    let reader = std::thread::spawn(move || inputs.read(&bar, |batch| sender.send(batch).is_ok()));
    let written = batches
        .into_iter()
        .try_for_each(|batch| importer.write(batch));
    // Every trail is sealed even after an error, so that importing again adds the rest.
    let closed: Vec<_> = importer
        .trails
        .into_values()
        .map(ImportTrail::close)
        .collect();
    let outcomes = closed.into_iter().collect::<Result<_>>()?;
    written?;
    let totals = reader
        .join()
        .map_err(|_| anyhow!("reading the logs failed"))?;
    Ok((outcomes, totals))
}

/// Routes each claim to its sandbox's trail.
struct Importer<'a> {
    destination: &'a ImportDestination,
    /// By identity.
    trails: BTreeMap<String, ImportTrail>,
    keeps_coverage: bool,
}

impl Importer<'_> {
    fn write(&mut self, claims: Vec<Claim>) -> Result<()> {
        let mut claims = claims.into_iter().peekable();
        while let Some(first) = claims.next() {
            let address = first.address.clone();
            let trail = self.trail_for(&first)?;
            trail.add(first);
            while let Some(claim) = claims.next_if(|claim| claim.address == address) {
                trail.add(claim);
            }
        }
        for trail in self.trails.values_mut() {
            ensure!(trail.flush(), "a trail could not be written");
        }
        Ok(())
    }

    fn trail_for(&mut self, claim: &Claim) -> Result<&mut ImportTrail> {
        let (identity, name) = self.destination.identity_and_name(claim);
        let is_full = self.trails.len() >= TRAILS_MAX;
        match self.trails.entry(identity) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => {
                ensure!(
                    !is_full,
                    "the logs name over {TRAILS_MAX} sandboxes; import fewer at once, or all \
                     into one with --name"
                );
                let trail = ImportTrail::open(
                    self.destination,
                    entry.key(),
                    name,
                    &claim.event,
                    self.keeps_coverage,
                )?;
                Ok(entry.insert(trail))
            }
        }
    }
}

impl ImportDestination {
    /// The identity and the name of a claim's trail. The identity is stored, so that a later import
    /// finds the same trail.
    fn identity_and_name(&self, claim: &Claim) -> (String, String) {
        let address = &claim.address;
        match (&self.name, &address.sandbox, self.origins.first()) {
            (Some(name), ..) => (format!("import:name:{name}"), name.clone()),
            (_, Some(name), _) => match &address.sandbox_id {
                Some(id) => (format!("import:id:{id}"), name.to_string()),
                None => (format!("import:name:{name}"), name.to_string()),
            },
            (_, _, Some(path)) => {
                let name = path.file_prefix().map_or("logs".into(), |name| {
                    name.to_string_lossy().replace(char::is_control, "?")
                });
                (
                    format!(
                        "import:path:{}",
                        self.origins.iter().min().unwrap_or(path).display()
                    ),
                    name,
                )
            }
            _ => {
                let name = address.session.as_deref().unwrap_or("stdin");
                (format!("import:stdin:{name}"), name.to_owned())
            }
        }
    }
}
