//! The string literals in a piece of code. Python, JavaScript and their like all quote alike.

use std::sync::LazyLock;

use regex::Regex;

use crate::model::escapes::unescape;

/// A comment, which may hold a stray quote, or a literal with its prefix.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"#[^\n]*",
        // After a value, this is Python's division.
        r"(?m:^|[;{,])[ \t]*//[^\n]*",
        r#"r?"""(?s:\\.|[^\\])*?""""#,
        r"r?'''(?s:\\.|[^\\])*?'''",
        r#"r?"(?:\\(?s:.)|[^"\\\n])*""#,
        r"r?'(?:\\(?s:.)|[^'\\\n])*'",
        r"`(?s:\\.|[^`\\])*`",
    ];
    Regex::new(&patterns.join("|")).expect("a constant pattern is valid")
});

/// The literals, in runs that only commas and opening brackets separate. So the arguments of
/// `run(["ls", "-l"])` make one run, and so do those of `spawn("ls", ["-l"])`.
pub fn literal_runs(code: &str) -> Vec<Vec<String>> {
    let mut runs: Vec<Vec<String>> = Vec::new();
    let mut previous_end = 0;
    for token in TOKEN.find_iter(code) {
        let Some(literal) = value_of(token.as_str()) else {
            continue;
        };
        let between = &code[previous_end..token.start()];
        let continues = between
            .chars()
            .all(|c| c.is_whitespace() || c == ',' || c == '[');
        match runs.last_mut() {
            Some(run) if continues => run.push(literal),
            _ => runs.push(vec![literal]),
        }
        previous_end = token.end();
    }
    runs
}

fn value_of(token: &str) -> Option<String> {
    let quoted = token.strip_prefix('r').unwrap_or(token);
    let quotes = ["\"\"\"", "'''", "\"", "'", "`"];
    let inside = quotes
        .iter()
        .find_map(|quote| quoted.strip_prefix(quote)?.strip_suffix(quote))?;
    Some(if token.starts_with('r') {
        inside.to_owned()
    } else {
        unescape(inside)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn literals_are_found_in_python_and_javascript() {
        let code = "# it's a list\nrun(['ls', \"-l\"], cwd=r'a\\n')\nopen('''b\n'c''')\nf(`d\\``)";
        assert_eq!(
            literal_runs(code),
            [&["ls", "-l"][..], &["a\\n"], &["b\n'c"], &["d`"]]
        );
    }

    #[test]
    fn two_slashes_start_a_comment_only_where_no_value_comes_before() {
        assert_eq!(
            literal_runs("// it's\nx = 7 // 2; f('a'); // b's 'c'"),
            [["a"]]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn any_text_comes_out_of_its_literal(text in "[a-zé '\"\n\t\\\\#`/]{0,20}") {
            let code = format!("run({}, shell=True)", serde_json::json!(text));
            prop_assert_eq!(literal_runs(&code), [[text]]);
        }
    }
}
