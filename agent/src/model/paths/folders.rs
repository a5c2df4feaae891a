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

/// Compilers, tools and editors leave files with these endings among a user's own.
#[rustfmt::skip]
const BY_PRODUCTS: &[&str] = &[
    ".DS_Store", ".a", ".aux", ".class", ".coverage", ".d", ".eslintcache", ".gcda", ".gcno", ".lo", ".lock", ".log", ".map", ".o", ".obj",
    ".orig", ".out", ".pid", ".pyc", ".pyo", ".rej", ".so", ".swp", ".tmp", ".tsbuildinfo", ".whl", "-journal", "-lock.json", "-lock.yaml", "-shm", "-wal", "~",
];
const TEMP_FOLDERS: [&str; 5] = ["/dev/shm", "/private/tmp", "/run/user", "/tmp", "/var/tmp"];

pub fn is_by_product(name: &[u8]) -> bool {
    BY_PRODUCTS
        .iter()
        .any(|ending| name.ends_with(ending.as_bytes()))
}

/// The temporary folder that a path is in. `named` is the one of `TMPDIR`. A project or a home, as
/// in `homes`, can itself be in `/tmp`, and then what is around it there is no scratch space.
pub fn temp_folder_of<'a>(
    path: &[u8],
    named: Option<&'a [u8]>,
    homes: &[&[u8]],
) -> Option<&'a [u8]> {
    let top_in = |temp: &[u8], path: &'_ [u8]| {
        let rest = path.strip_prefix(temp)?.strip_prefix(b"/")?;
        rest.split(|byte| *byte == b'/').next().map(<[u8]>::to_vec)
    };
    let mut folders = named.into_iter().chain(TEMP_FOLDERS.map(str::as_bytes));
    folders.find(|temp| {
        let top = top_in(temp, path);
        top.is_some()
            && !homes
                .iter()
                .any(|home| home == temp || top_in(temp, home) == top)
    })
}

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
