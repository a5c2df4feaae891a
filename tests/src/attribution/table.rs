//! The benchmark's scores as a Markdown table.

use super::score::{AttributionScore, Ratio};
use super::setup::AgentSetup;

const COLUMNS: [&str; 11] = [
    "set-up",
    "calls",
    "all effects named",
    "of distinct commands",
    "of identical commands",
    "claims",
    "wrong claims",
    "findings above low",
    "window",
    "lineage",
    "target",
];

pub struct ScoreRow {
    pub setup: AgentSetup,
    pub score: AttributionScore,
    /// Findings above low.
    pub alarms: usize,
    /// Whether the agent did all that the script asked.
    pub is_complete: bool,
}

impl ScoreRow {
    pub fn failed(setup: AgentSetup) -> ScoreRow {
        ScoreRow {
            setup,
            score: AttributionScore::default(),
            alarms: 0,
            is_complete: false,
        }
    }
}

pub fn print(title: &str, rows: &[ScoreRow]) {
    if rows.is_empty() {
        return;
    }
    println!("\n### {title}\n\n| {} |", COLUMNS.join(" | "));
    println!("|{}", " --- |".repeat(COLUMNS.len()));
    for row in rows {
        println!("{}", line(row.setup.0, std::slice::from_ref(row)));
    }
    println!("{}", line("**total**", rows));
}

/// One line for the sum of these rows, which have the same target.
pub fn line(name: &str, rows: &[ScoreRow]) -> String {
    let count = |of: fn(&ScoreRow) -> usize| rows.iter().map(of).sum::<usize>();
    let ratio = |of: fn(&AttributionScore) -> Ratio| {
        rows.iter()
            .fold(Ratio::default(), |sum, row| sum + of(&row.score))
    };
    let named = ratio(|score| score.effects + score.duplicates);
    let wrong = count(|row| row.score.wrong_claims.len());
    let alarms = count(|row| row.alarms);
    let setup = rows[0].setup;
    let is_clean = setup.has("no-profiles") || wrong + alarms == 0;
    let verdict = if rows.iter().any(|row| !row.is_complete) {
        "INCOMPLETE"
    } else if named.is_at_least(setup.target()) && is_clean {
        "met"
    } else {
        "MISSED"
    };
    let cells: [&dyn ToString; COLUMNS.len()] = [
        &name,
        &count(|row| row.score.calls),
        &named,
        &ratio(|score| score.effects),
        &ratio(|score| score.duplicates),
        &ratio(|score| score.exact + score.inferred + score.ambiguous).samples,
        &wrong,
        &alarms,
        &baseline(
            ratio(|score| score.by_window.effects),
            ratio(|score| score.by_window.credited),
        ),
        &baseline(
            ratio(|score| score.by_lineage.effects),
            ratio(|score| score.by_lineage.credited),
        ),
        &verdict,
    ];
    format!("| {} |", cells.map(|cell| cell.to_string()).join(" | "))
}

/// The effects that a simpler method named, and the housekeeping that it credited to a call.
fn baseline(effects: Ratio, credited: Ratio) -> String {
    let percent = |ratio: Ratio| (100 * ratio.hits).checked_div(ratio.samples).unwrap_or(0);
    format!("{}%, {}%", percent(effects), percent(credited))
}
