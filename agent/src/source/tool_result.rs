//! Finds the process or terminal id in a tool's result. The rest of a result is never kept.

/// How many bytes at each end of a result are searched.
const END_LEN: usize = 512;
/// Gemini CLI writes this and the process group after the command's output.
#[cfg(any(feature = "inference", test))]
const PID_LABEL: &str = "Process Group PGID: ";
/// Codex writes this and the terminal's id before [`OUTPUT_LABEL`].
const TERMINAL_LABEL: &str = "Process running with session ID ";
/// In a result from Codex, the command's own output follows this.
pub const OUTPUT_LABEL: &str = "Output:";

/// The process group that ran the command.
#[cfg(any(feature = "inference", test))]
pub fn process_group(result: &str) -> Option<u32> {
    let tail = &result[result.ceil_char_boundary(result.len().saturating_sub(END_LEN))..];
    number(tail.rsplit_once(PID_LABEL)?.1)
}

/// The terminal in which the command is still running.
pub fn terminal_id(result: &str) -> Option<u32> {
    let header = crate::event::text::head(result, END_LEN)
        .split(OUTPUT_LABEL)
        .next()?;
    number(header.split_once(TERMINAL_LABEL)?.1)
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
            process_group("Output: Process Group PGID: 1\nProcess Group PGID: 23\n</end>"),
            Some(23)
        );
        assert_eq!(
            terminal_id("Process running with session ID 7\nOutput:\n"),
            Some(7)
        );
        assert_eq!(
            terminal_id("Process exited with code 0\nOutput:\nProcess running with session ID 7"),
            None
        );
    }
}
