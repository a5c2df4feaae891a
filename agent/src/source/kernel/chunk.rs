//! Records that have been copied out of the ring.
//!
//! Taking a record writes to memory that the probes read for each of theirs, and that slows them. So
//! many are taken in one short burst, and worked on afterwards.

use aya::maps::{MapData, RingBuf};

#[derive(Default)]
pub struct RecordChunk {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl RecordChunk {
    const BYTES_WANTED: usize = 64 * 1024;

    /// Returns how many records it now holds.
    pub fn refill(&mut self, ring: &mut RingBuf<MapData>, most: usize) -> usize {
        self.bytes.clear();
        self.ends.clear();
        while self.ends.len() < most
            && !self.is_full()
            && let Some(record) = ring.next()
        {
            self.bytes.extend_from_slice(&record);
            self.ends.push(self.bytes.len());
        }
        self.ends.len()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= RecordChunk::BYTES_WANTED
    }

    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].iter().chain(&self.ends);
        starts
            .zip(&self.ends)
            .map(|(start, end)| &self.bytes[*start..*end])
    }
}
