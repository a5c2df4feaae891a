//! Data flows one way through the modules: each uses only those on the lines above its own.

use std::path::Path;

const LAYERS: &[&[&str]] = &[
    &["waker", "event", "hash", "http", "bounded_cache"],
    &["clock", "sandbox"],
    &["data_dir", "supervise"],
    &["source"],
    &["correlate"],
    &["findings"],
    &["trail"],
    &["collector", "import", "view"],
    &["export", "mcp", "proxy"],
    &["config", "run"],
    &["daemon"],
    &["cli", "fuzz"],
    &["layers", "lib", "main"],
];

#[test]
fn a_module_uses_only_those_before_it() {
    let (source, used) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        regex::Regex::new(r"crate::(\w+|\{[^}]*)").unwrap(),
    );
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let files = walkdir::WalkDir::new(&source)
        .into_iter()
        .flatten()
        .map(walkdir::DirEntry::into_path);
    for file in files.filter(|file| {
        file.extension().is_some_and(|it| it == "rs")
            && !file.to_string_lossy().ends_with("tests.rs")
    }) {
        let module = file
            .strip_prefix(&source)
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        let own = layer(module).unwrap_or_else(|| panic!("give {module} its place in LAYERS"));
        let text = std::fs::read_to_string(&file).unwrap();
        for found in used.captures_iter(text.split("mod tests {").next().unwrap()) {
            for other in found[1]
                .split([',', '{', ' '])
                .filter(|other| *other != module)
            {
                assert!(
                    layer(other).is_none_or(|its| its < own),
                    "{} uses {other}",
                    file.display()
                );
            }
        }
    }
}
