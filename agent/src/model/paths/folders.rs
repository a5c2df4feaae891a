//! Folders that tools fill, and that hold none of a user's own work.

/// A folder that holds a file of this name is a cache, by a convention that cargo and pytest keep.
pub const CACHE_TAG: &str = "CACHEDIR.TAG";

/// A tool makes these again from the files around them.
#[rustfmt::skip]
const REBUILDABLE: &[&str] = &[
    ".gradle", ".mypy_cache", ".next", ".nox", ".nuxt", ".parcel-cache", ".pnpm-store", ".pytest_cache", ".ruff_cache",
    ".svelte-kit", ".tox", ".turbo", ".venv", ".zig-cache", "bower_components", "node_modules", "site-packages",
];
/// These hold caches too. They are small, or other things can be in them.
#[rustfmt::skip]
const CACHES: &[&str] = &[
    ".cache", ".ccache", ".dart_tool", ".hypothesis", ".npm", "CMakeFiles", "Caches", "__pycache__", "htmlcov",
];
/// Where package managers keep their downloads and toolchains, beneath a home folder.
#[rustfmt::skip]
const PACKAGE_STORES: &[&str] = &[
    "/.bun/install", "/.cargo/git", "/.cargo/registry", "/.config/go/telemetry", "/.local/share/pnpm", "/.local/share/uv",
    "/.local/state", "/.m2/repository", "/.nuget/packages", "/.rustup", "/.yarn/berry", "/go/pkg",
];
/// These usually hold what a build made, but some projects keep sources in them.
const OUTPUTS: &[&str] = &[
    "_build", "build", "coverage", "dist", "out", "target", "venv",
];

pub fn is_rebuildable(name: &[u8]) -> bool {
    is_one_of(name, REBUILDABLE)
}

/// Whether a folder is surely one of dependencies or of caches.
pub fn is_generated(folder: &[u8], name: &[u8]) -> bool {
    is_rebuildable(name)
        || is_one_of(name, CACHES)
        || name.ends_with(b".egg-info")
        || PACKAGE_STORES
            .iter()
            .any(|store| folder.ends_with(store.as_bytes()))
}

pub fn may_be_output(name: &[u8]) -> bool {
    is_one_of(name, OUTPUTS)
}

fn is_one_of(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|it| it.as_bytes() == name)
}
