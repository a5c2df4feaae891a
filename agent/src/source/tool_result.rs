//! Finds the process or terminal id in a tool's result. The rest of a result is never kept.

use crate::agents;
use crate::event::text::head;

/// How many bytes at each end of a result are searched.
const END_LEN: usize = 512;

/// The process group that ran the command. An agent states it after the command's own output.
pub fn process_group(result: &str) -> Option<u32> {
    let tail = &result[result.ceil_char_boundary(result.len().saturating_sub(END_LEN))..];
    agents::protocols().find_map(|agent| number(tail.rsplit_once(agent.result_pid.as_ref()?)?.1))
}

/// The terminal in which the command is still running. An agent states it before the output.
pub fn terminal_id(result: &str) -> Option<u32> {
    agents::protocols().find_map(|agent| {
        let labels = agent.result_terminal.as_ref()?;
        let header = head(result, END_LEN).split(&labels.output).next()?;
        number(header.split_once(&labels.after)?.1)
    })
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
