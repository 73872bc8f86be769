//! The difference of two sets of any size, worked out on disk in bounded memory.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
    marker::PhantomData,
};

use serde::{Serialize, de::DeserializeOwned};

/// 16 MB of fingerprints.
const FINGERPRINTS_IN_MEMORY: u64 = 1 << 20;

/// The hash of an item, and the hash of one variant of it. Variant 0 matches every variant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fingerprint(pub u64, pub u64);

/// Candidates are added and cleared in any order. The result is the candidates that were never cleared.
pub struct DiskSetDiff<T> {
    candidates: BufWriter<File>,
    cleared: BufWriter<File>,
    clearances: u64,
    item: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> DiskSetDiff<T> {
    /// The files have no name, so even a crash leaves none behind.
    pub fn new() -> io::Result<Self> {
        let file = || tempfile::tempfile().map(BufWriter::new);
        Ok(Self { candidates: file()?, cleared: file()?, clearances: 0, item: PhantomData })
    }

    pub fn add(&mut self, mark: Fingerprint, candidate: &T) -> io::Result<()> {
        mark.write(&mut self.candidates)?;
        serde_json::to_writer(&mut self.candidates, candidate)?;
        self.candidates.write_all(b"\n")
    }

    pub fn clear(&mut self, mark: Fingerprint) -> io::Result<()> {
        self.clearances += 1;
        mark.write(&mut self.cleared)
    }

    /// Blocks while it reads the files, which it does once for each million cleared fingerprints.
    pub fn remaining(self) -> io::Result<impl Iterator<Item = io::Result<T>>> {
        Ok(self.in_passes_of(FINGERPRINTS_IN_MEMORY, false)?.map(|item| Ok(item?.1)))
    }

    /// Like [`Self::remaining`], but gives every candidate, with whether it was cleared.
    pub fn all(self) -> io::Result<impl Iterator<Item = io::Result<(bool, T)>>> {
        self.in_passes_of(FINGERPRINTS_IN_MEMORY, true)
    }

    fn in_passes_of(
        mut self,
        marks: u64,
        with_cleared: bool,
    ) -> io::Result<impl Iterator<Item = io::Result<(bool, T)>>> {
        let (passes, mut left) = (self.clearances / marks + 1, BufWriter::new(tempfile::tempfile()?));
        let (mut cleared, mut line) = (Vec::new(), Vec::new());
        for pass in 0..passes {
            let mut file = from_start(&mut self.cleared)?;
            cleared.clear();
            while let Some(mark) = Fingerprint::read(&mut file)? {
                cleared.extend((mark.0 % passes == pass).then_some(mark));
            }
            cleared.sort_unstable();
            let mut file = from_start(&mut self.candidates)?;
            while let Some(mark) = Fingerprint::read(&mut file)? {
                line.clear();
                file.read_until(b'\n', &mut line)?;
                if mark.0 % passes != pass {
                    continue;
                }
                let is_cleared = [mark, Fingerprint(mark.0, 0)].iter().any(|mark| cleared.binary_search(mark).is_ok());
                if with_cleared || !is_cleared {
                    write!(left, "[{is_cleared},")?;
                    left.write_all(line.trim_ascii_end())?;
                    left.write_all(b"]\n")?;
                }
            }
        }
        Ok(from_start(&mut left)?.lines().map(|line| Ok(serde_json::from_str(&line?)?)))
    }
}

fn from_start(writer: &mut BufWriter<File>) -> io::Result<BufReader<File>> {
    writer.rewind()?;
    writer.get_ref().try_clone().map(BufReader::new)
}

impl Fingerprint {
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.0) << 64 | u128::from(self.1)).to_le_bytes()
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self((both >> 64) as u64, both as u64)
    }

    fn write(self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&self.to_bytes())
    }

    fn read(from: &mut BufReader<File>) -> io::Result<Option<Self>> {
        if from.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut bytes = [0; 16];
        from.read_exact(&mut bytes)?;
        Ok(Some(Self::from_bytes(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn the_number_of_passes_changes_nothing(
            candidates in prop::collection::btree_set((0..30u64, 1..4u64), 0..60),
            cleared in prop::collection::vec((0..30u64, 0..4u64), 0..60),
            marks in 1..70u64,
        ) {
            let mut set_diff = DiskSetDiff::new().unwrap();
            candidates.iter().for_each(|&(a, b)| set_diff.add(Fingerprint(a, b), &(a, b)).unwrap());
            cleared.iter().for_each(|&(a, b)| set_diff.clear(Fingerprint(a, b)).unwrap());
            let mut left: Vec<(u64, u64)> = set_diff.in_passes_of(marks, false).unwrap().map(|item| item.unwrap().1).collect();
            left.sort_unstable();
            let expected = candidates.into_iter().filter(|&(a, b)| !cleared.contains(&(a, b)) && !cleared.contains(&(a, 0)));
            prop_assert_eq!(left, expected.collect::<Vec<_>>());
        }
    }
}
