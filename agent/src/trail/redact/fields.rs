//! Which fields of an event are masked, and how.
//!
//! Every string is masked as free text unless its field is listed here. A field is named by its
//! path in the event's JSON, and its rule also applies to everything inside it.

use std::sync::LazyLock;

use foldhash::HashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaskRule {
    /// Stored as it is.
    Exempt,
    /// Masks tokens, and learned secrets that cannot be ordinary words. Otherwise a sandbox could
    /// hide a host or a tool from the trail by calling its name a password.
    Name,
    /// Masks as free text, and also the values that a key or a flag marks as secret.
    Arguments,
}

/// The only fields that are stored unmasked.
#[rustfmt::skip]
pub const EXEMPT: &[&str] = &[
    // Ids that join events. Masking depends on the call and the time, so it would break the joins.
    "host", "sandbox.id", "process.id", "process.parent", "update.process", "log.id",
    "tool.call", "tool.alias", "tool.parent", "cause.call", "cause.candidates",
    "tool.inference", "inference.id", "inference.response_id", "inference.calls",
    "workspace.lost.cause.call", "workspace.lost.cause.candidates",
    "tool.traceparent", "inference.traceparent", "process.env",
    // Names of enum variants, times and addresses. They could not be parsed once masked.
    "type", "source", "file.access", "process.seccomp", "net.protocol", "tool.trust",
    "tool.status", "inference.status", "policy.action", "coverage.mode", "finding.severity",
    "log.severity", "gap.reason", "health.state", "cause.certainty", "cause.evidence", "cause.reason",
    "time", "gap.since", "net.address", "net.via", "net.proxy", "workspace.files.before",
    "workspace.files.end", "workspace.lost.what", "workspace.lost.how", "workspace.lost.time",
    "workspace.lost.cause.certainty", "workspace.lost.cause.evidence", "workspace.lost.cause.reason",
    // Hexadecimal that sandtrail writes itself.
    "tool.digest", "process.capabilities",
];

#[rustfmt::skip]
const NAMES: &[&str] = &[
    "sandbox.name", "sandbox.user", "sandbox.image", "error", "exit.signal",
    "file.path", "file.to", "file.mode", "net.host", "net.tunnel", "net.path", "dns",
    "process.exe", "process.cwd", "process.script", "process.proxy", "process.agent", "file.agent",
    "tool.name", "tool.server", "cause.tool", "cause.owner", "inference.host", "inference.model",
    "policy.rule", "policy.engine", "policy.method", "policy.tool", "log.class", "gap.log", "health.part",
    "finding.rule", "workspace.root", "workspace.home", "workspace.temp", "workspace.files.path",
    "container", "file.alias", "workspace.links", "workspace.undo", "workspace.lost.path", "workspace.lost.program",
    // These mention passwords and tokens without holding any.
    "finding.summary", "tool.description", "tool.annotations", "tool.definition",
];

const ARGUMENTS: &[&str] = &["tool.arguments", "process.argv"];

/// `None` for a field that is not listed.
pub fn rule_for(path: &str) -> Option<MaskRule> {
    static RULES: LazyLock<HashMap<&str, MaskRule>> = LazyLock::new(|| {
        let mut rules = HashMap::default();
        for (paths, rule) in [
            (EXEMPT, MaskRule::Exempt),
            (NAMES, MaskRule::Name),
            (ARGUMENTS, MaskRule::Arguments),
        ] {
            rules.extend(paths.iter().map(|path| (*path, rule)));
        }
        rules
    });
    RULES.get(path).copied()
}
