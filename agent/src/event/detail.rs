//! The objects that only some types of event have.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Container, Coverage, Dns, Exit, Finding, Gap, Health, Inference, Log, Net, Policy, Tool, Turn,
    Update, Workspace,
};

macro_rules! detail {
    ($($field:ident: $type:ty,)+) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        pub struct Detail {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)+
        }

        impl Detail {
            pub const NONE: Detail = Detail { $($field: None,)+ };
        }
    };
}

detail! {
    exit: Exit,
    net: Net,
    dns: Dns,
    turn: Turn,
    tool: Tool,
    inference: Inference,
    policy: Policy,
    log: Log,
    coverage: Coverage,
    finding: Finding,
    gap: Gap,
    health: Health,
    update: Update,
    workspace: Workspace,
    container: Container,
}
