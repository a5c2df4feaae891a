//! Writes the JSON of a value that needs no masking, without building a tree of it first.
//!
//! It checks each string as it goes by, and gives up at the first that might need masking.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{CharEscape, Formatter, Serializer};

use super::fields::{self, MaskRule};
use super::scope::MaskScope;

/// `None` if the part of an event at `path` has to go through [`MaskScope::to_json`].
pub fn write(scope: &MaskScope, path: &str, part: &impl Serialize) -> Option<String> {
    let mut checker = SecretCheckingFormatter {
        scope,
        path: String::with_capacity(64),
        rule: None,
        parents: Vec::with_capacity(8),
        is_in_key: false,
        has_fragment: false,
    };
    checker.enter(path).ok()?;
    let mut json = Vec::with_capacity(512);
    part.serialize(&mut Serializer::with_formatter(&mut json, checker))
        .ok()?;
    String::from_utf8(json).ok()
}

/// Writes JSON, and fails at the first string that may need masking.
struct SecretCheckingFormatter<'a> {
    scope: &'a MaskScope<'a>,
    path: String,
    rule: Option<MaskRule>,
    /// The length of the path and the rule of each object around this place.
    parents: Vec<(usize, Option<MaskRule>)>,
    is_in_key: bool,
    has_fragment: bool,
}

impl SecretCheckingFormatter<'_> {
    fn enter(&mut self, key: &str) -> io::Result<()> {
        self.path.push_str(key);
        self.rule = self.rule.or_else(|| fields::rule_for(&self.path));
        // What these hold can be judged only together.
        continue_if(self.rule != Some(MaskRule::Arguments))
    }

    fn is_clean(&self, text: &str) -> bool {
        match self.rule {
            Some(MaskRule::Exempt) => true,
            _ if self.is_in_key => !self.scope.key_has_secret(text),
            Some(_) => self.scope.masked_name(text).is_none(),
            None => self.scope.secrets_in_field(&self.path, text).is_empty(),
        }
    }
}

impl Formatter for SecretCheckingFormatter<'_> {
    fn begin_object_key<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        self.parents.push((self.path.len(), self.rule));
        if !self.path.is_empty() {
            self.path.push('.');
        }
        self.is_in_key = true;
        out.write_all(if is_first { b"" } else { b"," })
    }

    fn end_object_key<W: Write + ?Sized>(&mut self, _: &mut W) -> io::Result<()> {
        self.is_in_key = false;
        Ok(())
    }

    fn end_object_value<W: Write + ?Sized>(&mut self, _: &mut W) -> io::Result<()> {
        if let Some((path_len, rule)) = self.parents.pop() {
            self.path.truncate(path_len);
            self.rule = rule;
        }
        Ok(())
    }

    fn begin_string<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.has_fragment = false;
        out.write_all(b"\"")
    }

    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        // A secret could span two fragments.
        let is_first = !std::mem::replace(&mut self.has_fragment, true);
        continue_if((is_first || self.rule == Some(MaskRule::Exempt)) && self.is_clean(text))?;
        if self.is_in_key {
            self.enter(text)?;
        }
        out.write_all(text.as_bytes())
    }

    fn write_char_escape<W: Write + ?Sized>(&mut self, _: &mut W, _: CharEscape) -> io::Result<()> {
        continue_if(false)
    }

    fn write_raw_fragment<W: Write + ?Sized>(&mut self, _: &mut W, _: &str) -> io::Result<()> {
        continue_if(false)
    }
}

fn continue_if(is_clean: bool) -> io::Result<()> {
    if is_clean {
        Ok(())
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}
