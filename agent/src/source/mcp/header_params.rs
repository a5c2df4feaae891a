//! The arguments that a tool's schema wants repeated in `Mcp-Param-*` headers.

use serde_json::Value;

use crate::bounded_cache::BoundedCache;
use crate::hash::fingerprint;
use crate::source::json::LazyObject;

const ANNOTATION: &str = "x-mcp-header";
const TOOLS_MAX: usize = 4096;
const PARAMS_MAX: usize = 64;

/// A header's name, and the JSON pointer to its argument.
type HeaderParam = (String, String);

/// By a fingerprint of the tool's name.
pub struct HeaderParams(BoundedCache<u64, Vec<HeaderParam>>);

impl HeaderParams {
    pub fn new() -> HeaderParams {
        HeaderParams(BoundedCache::new(TOOLS_MAX))
    }

    /// Reads the tools that `result` lists, if any.
    pub fn learn(&mut self, result: &LazyObject) {
        for tool in result.objects("tools") {
            let key = fingerprint(&[tool.text("name").unwrap_or_default().as_bytes()]);
            let mut params = Vec::new();
            if tool
                .raw("inputSchema")
                .is_some_and(|it| it.contains(ANNOTATION))
            {
                collect(
                    &tool.value("inputSchema").unwrap_or_default(),
                    "",
                    &mut params,
                );
            }
            self.0.insert(key, params);
        }
    }

    /// Each header of a `tools/call`, with the argument that it must equal. Null stands for none.
    pub fn expected(&self, params: &LazyObject) -> Vec<(String, Value)> {
        let key = fingerprint(&[params.text("name").unwrap_or_default().as_bytes()]);
        let Some(known) = self.0.get(&key).filter(|known| !known.is_empty()) else {
            return Vec::new();
        };
        let arguments = params.value("arguments").unwrap_or_default();
        let with_argument = |(header, pointer): &HeaderParam| {
            (
                header.clone(),
                arguments.pointer(pointer).cloned().unwrap_or_default(),
            )
        };
        known.iter().map(with_argument).collect()
    }
}

fn collect(schema: &Value, pointer: &str, params: &mut Vec<HeaderParam>) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let pointer = format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"));
        collect(property, &pointer, params);
        if let Some(header) = property[ANNOTATION]
            .as_str()
            .filter(|_| params.len() < PARAMS_MAX)
        {
            params.push((format!("Mcp-Param-{header}"), pointer));
        }
    }
}
