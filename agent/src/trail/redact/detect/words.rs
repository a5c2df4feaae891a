//! Splits any text into commands and words, as a shell would.
//!
//! `model::shell` is for matching, and gives up on what is no script. Masking must read commands
//! inside Dockerfiles, YAML and prose too, in linear time, and must know where each byte came from.

use std::borrow::Cow;
use std::ops::Range;

#[derive(Default)]
pub struct SplitCommand<'a> {
    pub words: Vec<SplitWord<'a>>,
    /// Its here-string or here-document.
    pub input: Option<SplitWord<'a>>,
    /// Its output goes to the next command.
    pub is_piped: bool,
}

pub struct SplitWord<'a> {
    /// Without its quotes.
    pub text: Cow<'a, str>,
    /// Where each unbroken piece starts: in `text`, and in the source.
    pieces: Vec<(usize, usize)>,
    is_quoted: bool,
}

impl SplitCommand<'_> {
    pub fn argv(&self) -> Vec<&str> {
        self.words.iter().map(|word| &*word.text).collect()
    }
}

impl<'a> SplitWord<'a> {
    pub fn is_quoted(&self) -> bool {
        self.is_quoted
    }

    /// Where a range of `text` stands in the source.
    pub fn source_of(&self, range: Range<usize>) -> Option<Range<usize>> {
        let source_of_byte = |at: usize| {
            let piece = self.pieces.partition_point(|(start, _)| *start <= at);
            let (start, source) = self.pieces.get(piece.checked_sub(1)?)?;
            Some(source + (at - start))
        };
        if range.is_empty() {
            return None;
        }
        Some(source_of_byte(range.start)?..source_of_byte(range.end - 1)? + 1)
    }

    fn new() -> SplitWord<'a> {
        SplitWord {
            text: Cow::Borrowed(""),
            pieces: Vec::new(),
            is_quoted: false,
        }
    }

    fn push(&mut self, source: &'a str, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        self.pieces.push((self.text.len(), range.start));
        self.text += &source[range];
    }
}

pub fn split(text: &str) -> Vec<SplitCommand<'_>> {
    let mut commands = Vec::new();
    let mut command = SplitCommand::default();
    // The command whose here-document starts on the next line, and the word that ends it.
    let mut here_document: Option<(usize, String)> = None;
    let mut at = 0;
    while let Some(byte) = text.as_bytes().get(at) {
        let rest = &text[at..];
        if let Some(operand) = rest.strip_prefix("<<") {
            at = text.len() - operand.trim_start_matches(['<', '-', ' ']).len();
            let word = read_word(text, &mut at);
            if operand.starts_with('<') {
                command.input = Some(word);
            } else if word.text.starts_with(char::is_alphabetic) {
                here_document = Some((commands.len(), word.text.into_owned()));
            }
        } else if rest.starts_with("\\\n") || rest.starts_with("\\\r\n") {
            at += rest.find('\n').unwrap_or(0) + 1;
        } else if b" \t\r<>".contains(byte) {
            at += 1;
        } else if b"\n;&|()`".contains(byte) {
            at += 1;
            command.is_piped = *byte == b'|' && !rest.starts_with("||");
            if !command.words.is_empty() {
                commands.push(std::mem::take(&mut command));
            }
            if *byte == b'\n'
                && let Some((owner, delimiter)) = here_document.take()
                && let Some(owner) = commands.get_mut(owner)
            {
                owner.input = Some(read_here_document(text, &mut at, &delimiter));
            }
        } else {
            command.words.push(read_word(text, &mut at));
        }
    }
    commands.push(command);
    commands
}

fn read_word<'a>(text: &'a str, at: &mut usize) -> SplitWord<'a> {
    let mut word = SplitWord::new();
    let mut quote: Option<u8> = None;
    let mut piece_start = *at;
    while let Some(&byte) = text.as_bytes().get(*at) {
        let next = text.as_bytes().get(*at + 1);
        let is_escape = byte == b'\\'
            && match quote {
                None => next.is_some(),
                Some(b'"') => next.is_some_and(|next| b"\"\\$`\n".contains(next)),
                Some(_) => false,
            };
        let is_quote = quote == Some(byte) || (quote.is_none() && b"'\"".contains(&byte));
        if quote.is_none() && b" \t\r\n;&|()<>`".contains(&byte) {
            break;
        }
        if is_escape || is_quote {
            word.push(text, piece_start..*at);
            word.is_quoted = true;
            piece_start = *at + 1;
        }
        if is_escape {
            *at += 1;
            piece_start += usize::from(next == Some(&b'\n'));
        } else if is_quote {
            quote = quote.xor(Some(byte));
        }
        *at += 1;
    }
    word.push(text, piece_start..*at);
    word
}

fn read_here_document<'a>(text: &'a str, at: &mut usize, delimiter: &str) -> SplitWord<'a> {
    let start = *at;
    let lines = text[start..].split_inclusive('\n');
    let body = lines.take_while(|line| line.trim() != delimiter);
    *at += body.map(str::len).sum::<usize>();
    let mut word = SplitWord::new();
    word.push(text, start..*at);
    word.is_quoted = true;
    word
}
