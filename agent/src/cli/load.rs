//! `sandtrail load`: loads the probes, and shows the verifier's answer for each.

use anyhow::Result;

use super::GlobalArgs;

/// Nothing is enrolled, so nothing is recorded.
#[cfg(probes)]
pub fn execute(global: &GlobalArgs) -> Result<()> {
    use crate::source::kernel::{ProbeLoadResult, Probes, RingConfig};
    use crate::view::table::table;
    use crate::view::text::{escape, milliseconds, number};

    /// The verifier gives its reason at the end of its log.
    const LOG_LINES: usize = 30;

    let probes = Probes::load(RingConfig::SMALLEST)
        .map_err(|error| anyhow::anyhow!("{error:#}; `sandtrail doctor` says what is missing"))?;
    let verdicts = &probes.load_results;
    let mut printer = global.printer();
    if global.json {
        verdicts
            .iter()
            .try_for_each(|load_result| printer.object(load_result))?;
    } else {
        let row = |load_result: &ProbeLoadResult| {
            [
                load_result.probe.to_owned(),
                load_result
                    .verified_instructions
                    .map(|count| number(count.into()))
                    .unwrap_or_default(),
                milliseconds(load_result.duration_ms),
                load_result
                    .missing_coverage
                    .as_ref()
                    .map_or("accepted".into(), |missing| missing.reason.clone()),
            ]
        };
        printer.lines(table(
            ["PROBE", "INSTRUCTIONS", "TOOK", "VERDICT"],
            verdicts.iter().map(row),
        ))?;
        for (probe, log) in verdicts
            .iter()
            .filter_map(|load_result| Some((load_result.probe, load_result.verifier_log.as_ref()?)))
        {
            let end = log
                .lines()
                .skip(log.lines().count().saturating_sub(LOG_LINES))
                .map(escape);
            printer.lines(
                [format!("\nThe verifier on {probe}:")]
                    .into_iter()
                    .chain(end),
            )?;
        }
    }
    anyhow::ensure!(
        verdicts.iter().all(|load_result| load_result.loaded),
        "some probes did not load"
    );
    Ok(())
}

#[cfg(not(probes))]
pub fn execute(_: &GlobalArgs) -> Result<()> {
    anyhow::bail!("this build has no probes; build it with the default features")
}
