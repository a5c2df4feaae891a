//! The kernels that the suite runs on.

use clap::ValueEnum;

/// The slowest comes first, so that the others run beside it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernel {
    #[value(name = "arm64-6.1")]
    Arm64Linux6_1,
    #[value(name = "arm64-6.12")]
    Arm64Linux6_12,
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
}

impl Kernel {
    pub fn architecture(self) -> Architecture {
        match self {
            Kernel::Arm64Linux6_1 | Kernel::Arm64Linux6_12 => Architecture::Arm64,
            Kernel::Linux6_1 | Kernel::Linux6_12 => Architecture::Amd64,
        }
    }

    /// The package of Debian 12 that depends on the newest build of this kernel.
    pub fn metapackage(self) -> &'static str {
        match self {
            Kernel::Arm64Linux6_1 => "linux-image-cloud-arm64",
            Kernel::Arm64Linux6_12 => "linux-image-6.12-cloud-arm64",
            Kernel::Linux6_1 => "linux-image-cloud-amd64",
            Kernel::Linux6_12 => "linux-image-6.12-cloud-amd64",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub fn debian_name(self) -> &'static str {
        match self {
            Architecture::Amd64 => "amd64",
            Architecture::Arm64 => "arm64",
        }
    }
}
