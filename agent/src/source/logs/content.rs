//! A file's bytes as UTF-8, whether or not they are compressed or in UTF-16.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;

use encoding_rs_io::DecodeReaderBytes;

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const UTF_16: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];
const BUFFER_LEN: usize = 128 * 1024;

pub type TextReader<'a> = Box<dyn BufRead + Send + 'a>;
type ByteReader<'a> = Box<dyn Read + Send + 'a>;

pub fn text<'a>(bytes: impl Read + Send + 'a) -> io::Result<TextReader<'a>> {
    let (start, bytes) = peek(Box::new(bytes))?;
    let (start, bytes) = match start {
        _ if start.starts_with(GZIP) => peek(Box::new(flate2::read::MultiGzDecoder::new(bytes)))?,
        _ if start.starts_with(ZSTD) => peek(Box::new(zstd::Decoder::new(bytes)?))?,
        _ => (start, bytes),
    };
    let is_utf16 = UTF_16.iter().any(|mark| start.starts_with(mark));
    Ok(Box::new(BufReader::with_capacity(
        BUFFER_LEN,
        if is_utf16 {
            Box::new(DecodeReaderBytes::new(bytes))
        } else {
            bytes
        },
    )))
}

/// Whether a file is neither compressed nor in UTF-16, so that it can be read from any offset.
pub fn is_plain(file: &File) -> bool {
    let mut start = [0; 4];
    let _ = file.read_at(&mut start, 0);
    ![GZIP, ZSTD]
        .iter()
        .chain(&UTF_16)
        .any(|mark| start.starts_with(mark))
}

/// The text of a file from an offset on.
pub fn text_from(file: &File, offset: u64) -> io::Result<TextReader<'_>> {
    if is_plain(file) {
        return Ok(Box::new(BufReader::with_capacity(
            BUFFER_LEN / 4,
            OffsetReader { file, offset },
        )));
    }
    let mut text = text(OffsetReader { file, offset: 0 })?;
    io::copy(&mut text.by_ref().take(offset), &mut io::sink())?;
    Ok(text)
}

fn peek(mut bytes: ByteReader) -> io::Result<(Vec<u8>, ByteReader)> {
    let mut start = Vec::new();
    bytes.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(bytes))))
}

struct OffsetReader<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for OffsetReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(buffer, self.offset)?;
        self.offset += len as u64;
        Ok(len)
    }
}
