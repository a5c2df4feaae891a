//! `sandtrail diff`: compares a trail with a baseline.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::GlobalArgs;
use crate::config::load_baseline;
use crate::findings::baseline::BaselineMatcher;
use crate::view::diff;
use crate::view::findings::{EXIT_FOUND, fail_if_incomplete, read_coverage_problems};

#[derive(Args)]
pub struct DiffArgs {
    /// The sandbox's name, its id or a prefix of the id, or the path of a trail file [default: the
    /// newest sandbox]
    sandbox: Option<String>,
    /// Compare with this file, which `sandtrail baseline` wrote
    #[arg(long, value_name = "FILE")]
    baseline: PathBuf,
    /// List every difference. By default, only the first ten of each kind are listed
    #[arg(long, alias = "all")]
    no_limit: bool,
}

impl DiffArgs {
    pub fn execute(self, global: &GlobalArgs) -> Result<u8> {
        let known = BaselineMatcher::new(&load_baseline(&self.baseline)?)?;
        let mut reader = global.catalog().find(self.sandbox.as_deref())?;
        let mut printer = global.printer();
        let found = diff::new_items(&mut reader, &known)?;
        if found.is_empty() {
            log::info!(
                "{} did nothing that is not in the baseline",
                reader.header.sandbox.name
            );
            return Ok(fail_if_incomplete(&read_coverage_problems(&mut reader)?));
        }
        super::warn_if_cut_short(&reader)?;
        let printed = if global.json {
            found.iter().try_for_each(|novelty| printer.object(novelty))
        } else {
            printer.lines(diff::lines(
                &found,
                &mut reader,
                printer.width(),
                self.no_limit,
            )?)
        };
        super::ignore_broken_pipe(printed)?;
        Ok(EXIT_FOUND)
    }
}
