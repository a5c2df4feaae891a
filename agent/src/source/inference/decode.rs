//! Decodes a body's `Content-Encoding` incrementally.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;

use sandtrail_common::inference::wire::PAYLOAD_MAX;

pub struct BodyDecoder {
    input: Box<dyn Write>,
    output: DecodedBytes,
}

/// A bounded buffer that is shared with the decompressor, which owns its writer.
#[derive(Clone, Default)]
struct DecodedBytes(Rc<RefCell<Vec<u8>>>);

impl BodyDecoder {
    pub fn new(encoding: &str) -> io::Result<BodyDecoder> {
        let output = DecodedBytes::default();
        let input: Box<dyn Write> = match &*encoding.trim().to_ascii_lowercase() {
            "" | "identity" => Box::new(output.clone()),
            "gzip" | "x-gzip" => Box::new(flate2::write::MultiGzDecoder::new(output.clone())),
            "deflate" => Box::new(flate2::write::ZlibDecoder::new(output.clone())),
            "zstd" => Box::new(zstd::stream::write::Decoder::new(output.clone())?),
            "br" => Box::new(brotli_decompressor::DecompressorWriter::new(
                output.clone(),
                16 * 1024,
            )),
            _ => return Err(io::Error::other("its encoding is unknown")),
        };
        Ok(BodyDecoder { input, output })
    }

    pub fn feed(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.input
            .write_all(bytes)
            .and_then(|()| self.input.flush())
    }

    /// How many decoded bytes are buffered.
    pub fn len(&self) -> usize {
        self.output.0.borrow().len()
    }

    pub fn take(&mut self) -> Vec<u8> {
        self.output.0.take()
    }

    pub fn put_back(&mut self, taken: Vec<u8>) {
        self.output.0.replace(taken);
    }
}

impl Write for DecodedBytes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut output = self.0.borrow_mut();
        if output.len() + bytes.len() > PAYLOAD_MAX {
            return Err(io::Error::other("it is over 64 MiB"));
        }
        output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
