//! The profiles. The variables that name a call are listed with the probes, as `CALL_VARIABLES`.

use super::Description;

pub const ALL: &[Description] = &[CLAUDE_CODE, CODEX, OPENCODE, GEMINI, MINI];

const PLAIN: Description = Description {
    name: "",
    program: "",
    chores: &[],
    file_helpers: &[],
    own_files: &[],
    unwrap: |_| None,
    wrappers: &[],
    scaffolding: &[],
    has_transcript: false,
};

const CLAUDE_CODE: Description = Description {
    name: "claude-code",
    program: r"^(node (-\S+ )*(\S*/)?)?(claude|claude\.exe|claude-code/cli\.js)( |$)",
    chores: &[
        "^(git|gsettings get) ",
        r"^rg --no-config (--version$|.*--files )",
        r"^\w*sh -c -l[[:space:]]+\\builtin echo '--- claude-code-snapshot-started",
        r"(?s)^\w*sh -c (\{ 'eval' .* && )?env$",
    ],
    own_files: &[
        r"/\.claude(/|$|\.json)",
        r"/(claude-[\w-]+|cc-socks|\.cache/dconf)(/|$)",
    ],
    unwrap: claudes_command,
    wrappers: &[r"^sh \S+/rm-guard/\w+/rm -f$"],
    scaffolding: &[
        r"^\w*sh \S+/(claude-\w+-cwd|\.claude/shell-snapshots/[\w.-]+|\.claude/rm-guard/\w+/rm)$",
        r" /proc/\d+/coredump_filter$",
    ],
    has_transcript: true,
    ..PLAIN
};

const CODEX: Description = Description {
    name: "codex",
    program: r"^(node (-\S+ )*(\S*/)?)?codex(\.js|-\w+-unknown-linux-\w+)?( |$)",
    chores: &[
        "^(git|getconf|codex-code-mode-host)( |$)",
        r"^((sh \S*)?lsb_release|ps -p|sh -c if command -v flock) ",
        r"(?s)^\w*sh -l?c if .*__codex_snapshot_export_name",
        r#"^\w*sh -c set -e; \. "\S+/shell_snapshots/[\w.-]+"$"#,
        r"^bwrap (--help|--version|.* (/usr)?/bin/true)$",
    ],
    file_helpers: &[r"^(codex-linux-sandbox .* -- \S+|codex) --codex-run-as-fs-helper$"],
    own_files: &[
        r"/\.codex(/|$)",
        r"^(/tmp)?/(new|old)root(/|$)|^/bindfile\w+$|/codex-(bwrap|daemon)-",
        // Mount points that its sandbox makes in every writable folder.
        r"/\.(git|agents|aws)$",
    ],
    wrappers: &[
        r"^(exe --codex-run-as-|codex --codex-run-as-|codex-linux-sandbox |bwrap --as-pid-1 |\w*sh -c __CODEX_SNAPSHOT_)",
    ],
    scaffolding: &[
        r"^bwrap (/|/tmp|(/tmp)?/(new|old)root(/.*)?|/(proc|dev)/.*|/bindfile\w+)$",
        r"^codex \S*(/codex-(bwrap|daemon)-|/\.(git|codex|agents|aws)$)|^codex (/(proc|dev)/|\S+/codex-package\.json$)",
        r"^\w*sh \S+/\.codex/shell_snapshots/[\w.-]+$",
    ],
    has_transcript: true,
    ..PLAIN
};

const OPENCODE: Description = Description {
    name: "opencode",
    program: r"^(node (-\S+ )*(\S*/)?)?\.?opencode(\.exe)?( |$)",
    chores: &["^git ", "^rg .*--files"],
    own_files: &[
        r"/((\.(cache|config|git)|share|state|tmp)/|\.)opencode(/|$)",
        r"/\.(bun-\d+-\w+|[0-9a-f]{16}-\d+)\.(so|node)$",
    ],
    ..PLAIN
};

const GEMINI: Description = Description {
    name: "gemini",
    program: r"^(node (-\S+ )*(\S*/)?)?gemini(\.js)?( |$)",
    chores: &["^git "],
    own_files: &[r"/\.gemini(/|$)", r"/gemini-shell-\w+(/|$)"],
    unwrap: geminis_command,
    scaffolding: &[r"^\w*sh \S+/gemini-shell-\w+/bgpids\.tmp$"],
    ..PLAIN
};

const MINI: Description = Description {
    name: "mini-swe-agent",
    program: r"^(python[\d.]* (-\S+ )*(\S*/)?)?(mini|mini-swe-agent)( |$)",
    chores: &["^uname "],
    // The last is how Python finds a temporary folder.
    own_files: &[
        "/mini-swe-agent(/|$)",
        r"traj\w*\.json$",
        "/tmp/[a-z0-9_]{8}$",
    ],
    ..PLAIN
};

/// The script ends by evaluating the command, as one quoted word, and noting the working folder.
fn claudes_command(script: &str) -> Option<String> {
    const LEAD: &str = "&& eval ";
    /// So that a long script full of leads costs no more than a few passes.
    const LEADS_MAX: usize = 8;
    let (rest, folder_file) = script.rsplit_once(" && pwd -P >| ")?;
    let rest = Some(rest.strip_suffix(" < /dev/null").unwrap_or(rest))
        .filter(|_| folder_file.ends_with("-cwd"))?;
    let word = |(at, _): (usize, &str)| {
        <[String; 1]>::try_from(shlex::split(&rest[at + LEAD.len()..])?).ok()
    };
    rest.match_indices(LEAD)
        .take(LEADS_MAX)
        .find_map(word)
        .map(|[command]| command)
}

/// The command has lines of its own in a subshell, after a trap.
fn geminis_command(script: &str) -> Option<String> {
    let (_, rest) = script.strip_prefix("shopt -u ")?.split_once(" EXIT\n")?;
    rest.strip_suffix("\n)\n__code=$?\nexit $__code")
        .map(str::to_owned)
}
