//! The `opgate-publisher-elastic` service.

use std::process::ExitCode;

fn main() -> ExitCode {
    opgate_bus::main("opgate-publisher-elastic", opgate_publisher_elastic::serve)
}
