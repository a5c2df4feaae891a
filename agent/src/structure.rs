//! Tests of the crate's structure: which module may use which, and that names are distinct.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use regex::Regex;

/// Data flows one way through the modules: each uses only those on the lines above its own.
const LAYERS: &[&[&str]] = &[
    &[
        "allocator",
        "waker",
        "event",
        "hash",
        "http",
        "bounded_cache",
    ],
    &["clock", "sandbox"],
    &["data_dir", "supervise"],
    &["model"],
    &["agents"],
    &["source"],
    &["correlate"],
    &["findings"],
    &["trail"],
    &["changes"],
    &["collector", "import", "view"],
    &["export", "mcp", "proxy"],
    &["config", "run"],
    &["config_in_force", "daemon", "policy"],
    &["cli", "fuzz"],
    &["structure", "lib", "main"],
];

/// These get all that they need to know of an agent from the labels on events.
const WITHOUT_PROFILES: [&str; 3] = ["export", "findings", "view"];
/// These repeat the names of what they replace in a build without some feature.
const STAND_INS: [&str; 1] = ["collector/no_kernel.rs"];

/// Each source file by its path beneath `src`, with its text up to its tests.
fn sources() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = Vec::new();
    for entry in walkdir::WalkDir::new(&root) {
        let path = entry.unwrap().into_path();
        let relative = path.strip_prefix(&root).unwrap().to_owned();
        let is_test = relative
            .with_extension("")
            .iter()
            .any(|part| part == "tests");
        if path.extension().is_some_and(|it| it == "rs") && !is_test {
            let text = std::fs::read_to_string(&path).unwrap();
            sources.push((
                relative,
                text.split("mod tests {").next().unwrap().to_owned(),
            ));
        }
    }
    sources
}

#[test]
fn a_module_uses_only_those_before_it() {
    let used = Regex::new(r"crate::(\w+|\{[^}]*)").unwrap();
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    for (file, text) in sources() {
        let module = file
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        let own = layer(module).unwrap_or_else(|| panic!("give {module} its place in LAYERS"));
        for found in used.captures_iter(&text) {
            for other in found[1]
                .split([',', '{', ' '])
                .filter(|other| *other != module)
            {
                let is_before = layer(other).is_none_or(|its| its < own);
                let needs_profile = other == "agents" && WITHOUT_PROFILES.contains(&module);
                assert!(
                    is_before && !needs_profile,
                    "{} uses {other}",
                    file.display()
                );
            }
        }
    }
}

#[test]
fn no_two_types_share_a_name() {
    let definition =
        Regex::new(r"(?m)^(?:pub(?:\([^)]*\))? )?(?:struct|enum|trait|type) (\w+)").unwrap();
    let mut files_by_name: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
    for (file, text) in sources() {
        if STAND_INS.iter().any(|stand_in| file == Path::new(stand_in)) {
            continue;
        }
        for found in definition.captures_iter(&text) {
            files_by_name
                .entry(found[1].to_owned())
                .or_default()
                .push(file.clone());
        }
    }
    files_by_name.retain(|_, files| files.len() > 1);
    assert_eq!(files_by_name, BTreeMap::new());
}
