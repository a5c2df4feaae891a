//! Offsets of struct members, from the kernel's description of its own types.
//!
//! General BTF libraries build every one of some 150,000 types, which takes a third of a second and
//! tens of megabytes. Skipping from header to header takes a few milliseconds, so nothing needs to
//! be cached between runs.

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

const MAGIC: u16 = 0xeb9f;
const TYPE_SIZE: usize = 12;
const MEMBER_SIZE: usize = 12;
/// How deep anonymous members and type aliases are followed.
const DEPTH_MAX: usize = 16;

mod kind {
    pub const INT: u32 = 1;
    pub const POINTER: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const TYPEDEF: u32 = 8;
    pub const VOLATILE: u32 = 9;
    pub const CONST: u32 = 10;
    pub const RESTRICT: u32 = 11;
    pub const FUNCTION: u32 = 12;
    pub const PROTOTYPE: u32 = 13;
    pub const VARIABLE: u32 = 14;
    pub const SECTION: u32 = 15;
    pub const DECLARATION_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type starts in `types`. Ids count from 1.
    starts: Vec<u32>,
    /// Structs and typedefs. Drivers reuse short names, so one name can have several types.
    by_name: HashMap<&'a [u8], Vec<u32>>,
}

#[derive(Clone, Copy)]
struct BtfType {
    name: u32,
    kind: u32,
    items: usize,
    has_bitfields: bool,
    size_or_target: u32,
    items_at: usize,
}

impl<'a> Btf<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Btf<'a>> {
        ensure!(data.starts_with(&MAGIC.to_ne_bytes()), "it is not BTF");
        let section = |at: usize| {
            let start = read_u32(data, 4)? as usize + read_u32(data, at)? as usize;
            data.get(start..start + read_u32(data, at + 4)? as usize)
        };
        let (types, strings) = section(8).zip(section(16)).context("it is cut short")?;
        let mut btf = Btf {
            types,
            strings,
            starts: Vec::new(),
            by_name: HashMap::default(),
        };
        let mut at = 0;
        while let Some(found) = btf.type_at(at) {
            btf.starts.push(at as u32);
            if found.name != 0 && matches!(found.kind, kind::STRUCT | kind::TYPEDEF) {
                btf.by_name
                    .entry(btf.string(found.name))
                    .or_default()
                    .push(btf.starts.len() as u32);
            }
            at = found.items_at
                + match found.kind {
                    kind::INT | kind::VARIABLE | kind::DECLARATION_TAG => 4,
                    kind::ARRAY => 12,
                    kind::STRUCT | kind::UNION | kind::SECTION | kind::ENUM64 => found.items * 12,
                    kind::ENUM | kind::PROTOTYPE => found.items * 8,
                    ..=kind::ENUM64 => 0,
                    unknown => anyhow::bail!(
                        "it has types of kind {unknown}, which is newer than this release"
                    ),
                };
        }
        Ok(btf)
    }

    /// The offset in bytes of `struct.member.member`, or the size of a lone `struct`.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let (name, members) = path.split_once('.').unwrap_or((path, ""));
        self.named(name)
            .filter(|found| found.kind == kind::STRUCT)
            .find_map(|outer| {
                if members.is_empty() {
                    return Some(outer.size_or_target);
                }
                let step = |(at, within): (u32, BtfType), name: &str| {
                    let (offset, member) = self.member(within, name.as_bytes(), 0)?;
                    Some((at.checked_add(offset)?, member))
                };
                members
                    .split('.')
                    .try_fold((0, outer), step)
                    .map(|(offset, _)| offset)
            })
    }

    pub fn struct_id(&self, name: &str) -> Option<u32> {
        let mut ids = self.by_name.get(name.as_bytes())?.iter().copied();
        ids.find(|id| self.type_of(*id).is_some_and(|it| it.kind == kind::STRUCT))
    }

    /// Searches all the types: one function is wanted, and an index of them would cost more.
    pub fn function_id(&self, name: &str) -> Option<u32> {
        let terminated = format!("{name}\0");
        (1..=self.starts.len() as u32).find(|id| {
            self.type_of(*id).is_some_and(|found| {
                let text = self.strings.get(found.name as usize..).unwrap_or_default();
                found.kind == kind::FUNCTION && text.starts_with(terminated.as_bytes())
            })
        })
    }

    /// How many arguments a tracepoint passes, if the kernel has it.
    pub fn tracepoint_arguments(&self, name: &str) -> Option<usize> {
        let pointer = self.resolve(
            self.named(&format!("btf_trace_{name}"))
                .next()?
                .size_or_target,
        )?;
        if pointer.kind != kind::POINTER {
            return None;
        }
        let prototype = self.resolve(pointer.size_or_target)?;
        prototype.items.checked_sub(1)
    }

    fn named(&self, name: &str) -> impl Iterator<Item = BtfType> {
        self.by_name
            .get(name.as_bytes())
            .into_iter()
            .flatten()
            .filter_map(|id| self.type_of(*id))
    }

    /// Looks inside anonymous members too, as C does.
    fn member(&self, within: BtfType, wanted: &[u8], depth: usize) -> Option<(u32, BtfType)> {
        if depth > DEPTH_MAX || !matches!(within.kind, kind::STRUCT | kind::UNION) {
            return None;
        }
        (0..within.items).find_map(|index| {
            let at = within.items_at + index * MEMBER_SIZE;
            let name = self.string(read_u32(self.types, at)?);
            let member = self.resolve(read_u32(self.types, at + 4)?)?;
            let bits = read_u32(self.types, at + 8)?;
            let offset = if within.has_bitfields {
                bits & 0xff_ffff
            } else {
                bits
            } / 8;
            if name.is_empty() {
                let (inner, member) = self.member(member, wanted, depth + 1)?;
                Some((offset.checked_add(inner)?, member))
            } else {
                (name == wanted).then_some((offset, member))
            }
        })
    }

    /// The type behind any aliases and qualifiers.
    fn resolve(&self, mut id: u32) -> Option<BtfType> {
        for _ in 0..DEPTH_MAX {
            let found = self.type_of(id)?;
            if !matches!(
                found.kind,
                kind::TYPEDEF | kind::VOLATILE | kind::CONST | kind::RESTRICT | kind::TYPE_TAG
            ) {
                return Some(found);
            }
            id = found.size_or_target;
        }
        None
    }

    fn type_of(&self, id: u32) -> Option<BtfType> {
        self.type_at(*self.starts.get(id.checked_sub(1)? as usize)? as usize)
    }

    fn type_at(&self, at: usize) -> Option<BtfType> {
        let info = read_u32(self.types, at + 4)?;
        Some(BtfType {
            name: read_u32(self.types, at)?,
            kind: info >> 24 & 0x7f,
            items: info as usize & 0xff_ffff,
            has_bitfields: info >> 31 == 1,
            size_or_target: read_u32(self.types, at + 8)?,
            items_at: at + TYPE_SIZE,
        })
    }

    fn string(&self, at: u32) -> &'a [u8] {
        let rest = self.strings.get(at as usize..).unwrap_or_default();
        rest.split(|byte| *byte == 0).next().unwrap_or_default()
    }
}

fn read_u32(data: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*data.get(at..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct file { int a; union { const int b; }; }`
    fn sample() -> Vec<u8> {
        let strings = b"\0file\0a\0b\0";
        #[rustfmt::skip]
        let types: &[u32] = &[
            0, kind::INT << 24, 4, 32,
            0, kind::CONST << 24, 1,
            0, kind::UNION << 24 | 1, 4, 8, 2, 0,
            1, kind::STRUCT << 24 | 2, 16, 6, 1, 0, 0, 3, 64,
        ];
        let len = types.len() as u32 * 4;
        let header = [
            u32::from(MAGIC) | 1 << 16,
            24,
            0,
            len,
            len,
            strings.len() as u32,
        ];
        header
            .iter()
            .chain(types)
            .flat_map(|word| word.to_ne_bytes())
            .chain(*strings)
            .collect()
    }

    #[test]
    fn finds_members_inside_anonymous_ones() {
        let data = sample();
        let btf = Btf::parse(&data).unwrap();
        let found = ["file", "file.a", "file.b", "file.c", "inode.a"].map(|path| btf.offset(path));
        assert_eq!(found, [Some(16), Some(0), Some(8), None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn corrupt_btf_does_not_panic(at in 0..sample().len(), byte: u8) {
            let mut data = sample();
            data[at] = byte;
            if let Ok(btf) = Btf::parse(&data) {
                prop_assert_eq!(btf.offset("file.b.nothing.at.all"), None);
            }
        }
    }
}
