//! Making trails from logs that exist. Reading, merging and writing each have a thread, and memory does not grow.

mod input;
mod seen_keys;
mod trail;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::{Result, anyhow, ensure};
use indicatif::ProgressBar;

pub use self::input::{Inputs, Totals};
use self::trail::ImportTrail;
pub use self::trail::Outcome;
use crate::folder::DataFolder;
use crate::source::Claim;

const TRAILS_MAX: usize = 200;

pub struct Destination {
    pub folder: DataFolder,
    /// Everything goes to the one trail of this name.
    pub name: Option<String>,
    /// The files and folders that were given. The first names the trail of records that name no sandbox.
    pub origins: Vec<PathBuf>,
}

pub fn import(
    inputs: Inputs,
    destination: &Destination,
    bar: &ProgressBar,
) -> Result<(Vec<Outcome>, Totals)> {
    let (sender, batches) = mpsc::sync_channel::<Vec<Claim>>(1);
    let mut trails: BTreeMap<String, ImportTrail> = BTreeMap::new();
    let (bar, keeps_coverage) = (bar.clone(), destination.name.is_none() || inputs.len() == 1);
    let reader = std::thread::spawn(move || inputs.read(&bar, |batch| sender.send(batch).is_ok()));
    let mut write = |claims: Vec<Claim>| -> Result<()> {
        let mut last: Option<(_, String)> = None;
        for claim in claims {
            if last
                .as_ref()
                .is_none_or(|(address, _)| *address != claim.address)
            {
                let (identity, name) = destination.of(&claim);
                if !trails.contains_key(&identity) {
                    ensure!(
                        trails.len() < TRAILS_MAX,
                        "the logs name over {TRAILS_MAX} sandboxes; import fewer at once, or all into one with --name"
                    );
                    trails.insert(
                        identity.clone(),
                        ImportTrail::open(
                            &destination.folder,
                            &identity,
                            name,
                            &claim.event,
                            keeps_coverage,
                        )?,
                    );
                }
                last = Some((claim.address.clone(), identity));
            }
            if let Some(trail) = last
                .as_ref()
                .and_then(|(_, identity)| trails.get_mut(identity))
            {
                trail.take(claim);
            }
        }
        ensure!(
            trails.values_mut().all(ImportTrail::store),
            "a trail could not be written"
        );
        Ok(())
    };
    // What has been stored is sealed in any case, and importing again adds the rest.
    let written = batches.into_iter().try_for_each(&mut write);
    let outcomes: Vec<_> = trails.into_values().map(ImportTrail::close).collect();
    let outcomes: Result<Vec<_>> = outcomes.into_iter().collect();
    Ok((
        outcomes.and_then(|outcomes| written.map(|()| outcomes))?,
        reader
            .join()
            .map_err(|_| anyhow!("reading the logs failed"))?,
    ))
}

impl Destination {
    /// What a later import finds a claim's trail by, and the trail's name.
    fn of(&self, claim: &Claim) -> (String, String) {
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
