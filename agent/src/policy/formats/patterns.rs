//! Matching paths and hosts as the formats do.

use std::cell::OnceCell;
use std::net::IpAddr;

use globset::{GlobBuilder, GlobMatcher};

use crate::model::paths::{is_within, with_folders};
use crate::policy::needs::SandboxPlaces;

pub fn has_glob(path: &str) -> bool {
    path.contains(['*', '?', '[', ']'])
}

/// A path or a glob in a policy. It covers all that is beneath what it names.
pub struct PathPattern {
    pub text: String,
    is_glob: bool,
    /// Made absolute at its first use, when the sandbox's folders are known.
    resolved: OnceCell<(String, Option<GlobMatcher>)>,
}

impl PathPattern {
    pub fn new(text: &str) -> PathPattern {
        PathPattern {
            is_glob: has_glob(text.trim_end_matches("/**")),
            ..PathPattern::literal(text)
        }
    }

    pub fn literal(text: &str) -> PathPattern {
        PathPattern {
            text: text.to_owned(),
            is_glob: false,
            resolved: OnceCell::new(),
        }
    }

    pub fn is_glob(&self) -> bool {
        self.is_glob
    }

    /// The length of the path that it names, if that is or holds `path`. Longer is more specific.
    pub fn depth_over(&self, path: &str, places: &SandboxPlaces) -> Option<usize> {
        let (resolved, glob) = self.resolved.get_or_init(|| {
            let resolved = places.resolve(self.text.trim_end_matches("/**"));
            let glob = GlobBuilder::new(&resolved)
                .literal_separator(true)
                .build()
                .ok();
            (
                resolved,
                glob.filter(|_| self.is_glob).map(|it| it.compile_matcher()),
            )
        });
        match glob {
            Some(glob) => with_folders(path)
                .find(|it| glob.is_match(it))
                .map(str::len),
            None => (resolved.is_empty() || is_within(path, resolved)).then_some(resolved.len()),
        }
    }
}

/// The most specific of the patterns that cover a path, with its depth.
pub fn deepest<'a>(
    patterns: &'a [PathPattern],
    path: &str,
    places: &SandboxPlaces,
) -> Option<(usize, &'a PathPattern)> {
    let covering = patterns
        .iter()
        .filter_map(|it| Some((it.depth_over(path, places)?, it)));
    covering.max_by_key(|(depth, _)| *depth)
}

/// The labels that a host has in front of a domain, if it is a subdomain of that.
pub fn subdomain_of<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    host.strip_suffix(&domain.to_ascii_lowercase())?
        .strip_suffix('.')
}

/// Whether an address is loopback or link-local, which sandboxes guard apart.
pub fn is_local(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_loopback() || address.is_link_local(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unicast_link_local(),
    }
}
