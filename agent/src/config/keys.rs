//! The config's known keys, and the warnings about those that are misspelt.

use strsim::levenshtein;

use crate::findings::FindingsSettings;

/// Every known key, so that a misspelt one gets a warning.
pub const KEYS: &[&str] = &[
    "version",
    "data_dir",
    "agents.built_in",
    "agents.profiles",
    "daemon.cgroups",
    "daemon.runtime_sockets",
    "daemon.labels",
    "daemon.kubernetes_logs",
    "daemon.cri_socket",
    "daemon.namespaces",
    "daemon.pod_labels",
    "daemon.logs",
    "daemon.exports",
    "daemon.baseline",
    "daemon.prompts",
    "daemon.probes",
    "daemon.require_kernel",
    "daemon.readers",
    "daemon.ring_size",
    "findings.severity",
    "findings.silence",
    "findings.rule",
    "privacy.file_bodies",
    "retention.max_age",
    "retention.max_sandbox_size",
    "retention.max_total_size",
    "snapshot.max_age",
    "snapshot.max_file_size",
    "snapshot.max_run_size",
    "snapshot.max_total_size",
    "snapshot.skip",
];

/// The known keys of each `[[findings.silence]]` and `[[findings.rule]]`.
const ENTRY_KEYS: [(&str, &[&str]); 2] = [
    ("silence", &["rule", "path", "program", "host", "tool"]),
    (
        "rule",
        &[
            "name", "severity", "advice", "access", "path", "program", "host", "tool",
        ],
    ),
];

pub fn unknown_key_warnings(table: &toml::Table) -> Vec<String> {
    let mut keys = Vec::new();
    for (key, value) in table {
        match value.as_table() {
            Some(section) => keys.extend(section.keys().map(|inner| format!("{key}.{inner}"))),
            None => keys.push(key.clone()),
        }
    }
    keys.retain(|key| !KEYS.contains(&key.as_str()));
    keys.iter()
        .map(|key| {
            let nearest = nearest_key(key);
            format!("the key {key} is unknown, and is ignored; did you mean {nearest}?")
        })
        .collect()
}

/// Compares the last components first, so that a key in the wrong section is recognised.
fn nearest_key(key: &str) -> &'static str {
    fn leaf(key: &str) -> &str {
        key.rsplit('.').next().unwrap_or_default()
    }
    let nearest = KEYS
        .iter()
        .min_by_key(|known| (levenshtein(leaf(key), leaf(known)), levenshtein(key, known)));
    nearest.unwrap_or(&"")
}

/// Drops each silence or rule that has an unknown key, because without its misspelt condition it
/// would match more than was meant. Returns the warnings.
pub fn drop_misspelt_entries(table: &toml::Table, settings: &mut FindingsSettings) -> Vec<String> {
    let mut warnings = Vec::new();
    for ((list, known), entries) in ENTRY_KEYS
        .into_iter()
        .zip([&mut settings.silence, &mut settings.rule])
    {
        let written = table
            .get("findings")
            .and_then(|findings| findings.get(list)?.as_array());
        let mut written = written
            .into_iter()
            .flatten()
            .filter_map(toml::Value::as_table);
        entries.retain(|_| {
            let mut keys = written.next().into_iter().flat_map(toml::Table::keys);
            let Some(key) = keys.find(|key| !known.contains(&key.as_str())) else {
                return true;
            };
            let nearest = known
                .iter()
                .min_by_key(|known| levenshtein(key, known))
                .unwrap_or(&"");
            warnings.push(format!(
                "the key {key} is unknown, so its [[findings.{list}]] is ignored; \
                 did you mean {nearest}?"
            ));
            false
        });
    }
    warnings
}
