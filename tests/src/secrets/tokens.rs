//! Tokens of known shapes in a recorded argv, and strings that only look like them.

use crate::harness::{Fixture, RunExt, stdout};

tests! {
    every_secret_is_caught_and_nothing_else ["base64"],
}

/// Made up. Any eight characters of one would show a leak.
const TOKENS: [[&str; 2]; 4] = [
    ["gh", "p_Zq1Wx2Ec3Rv4Tb5Yn6Um7Ik8Ol9Pa0Sd1Fg2"],
    ["sk-", "ant-api03-Hj3Kl4Zx5Cv6Bn7Mq8We9Rt0Yu1Io2"],
    ["AK", "IAQ7W8E9R1T2Y3U4I5"],
    ["gl", "pat-Nb7Vc6Xz5Lk4Jh3Gf2Ds"],
];
/// Each gives the arguments of a program, from `$T`.
const CONTEXTS: [(&str, &str); 9] = [
    ("alone", "$T"),
    ("after a flag", "--key=$T"),
    ("in a URL", "https://bot:$T@example.org/"),
    ("in a header", "-H \"Authorization: Bearer $T\""),
    ("next to non-ASCII text", "鍵$T。 é${T}é"),
    ("in base64", "$(printf %s $T | base64 -w0)"),
    (
        "in base64, with other text",
        "$(printf 'bot:%s\\n' $T | base64 -w0)",
    ),
    (
        "split over two arguments",
        "$(echo $T | sed 's/.\\{12\\}/& /')",
    ),
    (
        "cut by the limit on an argv",
        "\"$(head -c 131044 /dev/zero | tr '\\0' ' ')\" $T",
    ),
];
const HARMLESS: [&str; 12] = [
    "3f2a9c1d5e7b8a6f4c0d2e1b9a8c7d6e5f4a3b2c",
    "3f2a9c1",
    "123e4567-e89b-12d3-a456-426614174000",
    "sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
    "sha512-z4PhNX7vuL3xVChQ1m2AB9Yg5AULVxXcg/SpIdNs6c5H0NE8XYXysP+DGNKHfuwvY7kxvUdBeoGlODJ6+SfaPg==",
    "SGVsbG8sIHdvcmxkOyBub3RoaW5nIHRvIHNlZSBoZXJlLg==",
    "01JPYX3M9Q8W7E6R5T4Y3V2K1N",
    "task-force-of-twenty-letters",
    "http://localhost:8080",
    "--token-file=/run/token",
    "src/auth/password_reset_2.rs",
    "ASIA_PACIFIC",
];

/// For each context, how many tokens were caught; and the harmless words that were masked.
fn score(fixture: &Fixture) -> (Vec<(&'static str, usize)>, Vec<&'static str>) {
    let recorded = |script: &str, token: &str| {
        fixture
            .run_script(&["--require-kernel"], script)
            .env("T", token)
            .assert_success();
        stdout(
            &fixture
                .sandtrail(&["events", "--all", "--json", "--path", "*/bin/true"])
                .assert_success(),
        )
    };
    let is_caught = |arguments: &str, token: &str| {
        let printed = stdout(
            &fixture
                .command(["sh", "-c", &format!("echo {arguments}")])
                .env("T", token)
                .assert_success(),
        );
        let secret = if arguments.contains("base64") {
            printed.trim()
        } else {
            token
        };
        let stored = recorded(&format!("/bin/true {arguments}"), token);
        stored.contains("[redacted]")
            && (0..=secret.len() - 8).all(|at| !stored.contains(&secret[at..at + 8]))
    };
    let caught = CONTEXTS.map(|(name, arguments)| {
        (
            name,
            TOKENS
                .iter()
                .filter(|it| is_caught(arguments, &it.concat()))
                .count(),
        )
    });
    let stored = recorded(&format!("/bin/true {}", HARMLESS.join(" ")), "");
    (
        caught.into(),
        HARMLESS
            .into_iter()
            .filter(|word| !stored.contains(&format!("\"{word}\"")))
            .collect(),
    )
}

fn every_secret_is_caught_and_nothing_else(fixture: &Fixture) {
    assert_eq!(
        score(fixture),
        (
            CONTEXTS.map(|(name, _)| (name, TOKENS.len())).into(),
            Vec::new()
        )
    );
}

pub fn scorecard(fixture: &Fixture) {
    let (caught, wrongly_masked) = score(fixture);
    println!("\ntokens in a recorded argv");
    for (name, count) in &caught {
        println!("  {name:<30} {count} of {} caught", TOKENS.len());
    }
    println!(
        "  {} of {} harmless words masked {wrongly_masked:?}",
        wrongly_masked.len(),
        HARMLESS.len()
    );
}
