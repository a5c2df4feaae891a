//! What a tool's result says of the processes behind it. The rest of a result is never kept.

/// How much of each end of a result is looked at.
const END_LEN: usize = 512;

/// Gemini CLI states the process group after the command's output.
#[cfg(any(feature = "inference", test))]
pub fn pid(result: &str) -> Option<u32> {
    let tail = &result[result.ceil_char_boundary(result.len().saturating_sub(END_LEN))..];
    number(tail.rsplit_once("Process Group PGID: ")?.1)
}

/// Codex states the session before the command's output.
pub fn terminal(result: &str) -> Option<u32> {
    let header = crate::event::text::head(result, END_LEN)
        .split("Output:")
        .next()?;
    number(header.split_once("Process running with session ID ")?.1)
}

fn number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_in_the_commands_output_is_ignored() {
        assert_eq!(
            pid("Output: Process Group PGID: 1\nProcess Group PGID: 23\n</end>"),
            Some(23)
        );
        assert_eq!(
            terminal("Process running with session ID 7\nOutput:\n"),
            Some(7)
        );
        assert_eq!(
            terminal("Process exited with code 0\nOutput:\nProcess running with session ID 7"),
            None
        );
    }
}
