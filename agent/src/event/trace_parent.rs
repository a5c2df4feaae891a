//! A W3C `traceparent`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace: u128,
    pub span: u64,
}

impl TraceParent {
    pub fn parse(text: &str) -> Option<TraceParent> {
        let parts: [&str; 4] = text.split('-').collect::<Vec<_>>().try_into().ok()?;
        let is_hex = parts
            .iter()
            .flat_map(|part| part.bytes())
            .all(|byte| byte.is_ascii_hexdigit());
        let (trace, span) = (
            u128::from_str_radix(parts[1], 16).ok()?,
            u64::from_str_radix(parts[2], 16).ok()?,
        );
        (is_hex && parts.map(str::len) == [2, 32, 16, 2] && trace != 0 && span != 0)
            .then_some(TraceParent { trace, span })
    }
}
