//! What the module of a sink or a step imports, and the macro that registers it.

pub(crate) use std::time::Duration;

pub(crate) use opgate_event::Event;
pub(crate) use opgate_fault::{Failure, Fault};
pub(crate) use opgate_script::Script;

pub(crate) use crate::check::field::{Field, Fields, all};
pub(crate) use crate::check::{literal::Variables, request};
pub(crate) use crate::grammar::Shape::{self, Flag, Named, OneOrList, Text};
pub(crate) use crate::grammar::{FILE, HEADERS, MAX_MEMORY, NAME, ONLY_FOR, SCRIPT_TIMEOUT, TEXTS, TIMEOUT, TLS};
pub(crate) use crate::grammar::{Section, choice, optional, preset, required};
pub(crate) use crate::sinks::{Needs, Publisher, SinkKind, SinkType};
pub(crate) use crate::steps::{Server, Step, StepType};
pub(crate) use crate::{EnvString, EnvTemplate, Tls};

/// Each line `module::Type => "Summary."` declares a module, adds its `KEYS` to the grammar, and adds a variant to
/// the enum, which dereferences to the trait that `Type` implements. A `beside` key may stand next to the kind. So may
/// the `shared` keys, which are also added to the options of every kind.
macro_rules! registry {
    (@section $module:ident) => {{
        const COUNT: usize = $module::KEYS.keys.len() + SHARED.len();
        const KEYS: &[crate::grammar::Key] = &crate::grammar::joined::<COUNT>($module::KEYS.keys, SHARED);
        const SECTION: &Section = &Section { name: $module::KEYS.name, about: $module::KEYS.about, keys: KEYS };
        SECTION
    }};
    (
        enum $kinds:ident: $interface:ident $(, beside $beside:ident, shared $($shared:ident),+)?;
        $($(#[$only:meta])? $module:ident::$kind:ident => $summary:literal,)*
    ) => {
        $($(#[$only])? mod $module; $(#[$only])? pub use $module::*;)*

        #[derive(Clone, Debug, PartialEq)]
        #[allow(clippy::large_enum_variant, reason = "a plan holds a handful")]
        pub enum $kinds {
            $($(#[$only])? $kind($kind),)*
        }

        const SHARED: &[crate::grammar::Key] = &[$($(crate::grammar::$shared),+)?];

        impl $kinds {
            /// The keys that a list item may have: any shared key, such as `name`, and then one for each kind.
            pub(crate) const KEYS: &[crate::grammar::Key] =
                &[
                    $($beside, $(crate::grammar::$shared,)+)?
                    $($(#[$only])? optional($module::KEYS.name, Shape::Section(registry!(@section $module)), $summary),)*
                ];

            /// Its key in the config.
            pub fn name(&self) -> &'static str {
                match self {
                    $($(#[$only])? Self::$kind(_) => $module::KEYS.name,)*
                }
            }

            /// Reads the options under a kind's key. Returns the raw fields, and the checked options if they are valid.
            pub(crate) fn read<'c>(options: &Field<'c>, steps: &[Step]) -> Option<(Fields<'c>, Option<Self>)> {
                $($(#[$only])? if options.key == $module::KEYS.name {
                    let fields = options.section(registry!(@section $module))?;
                    let kind = $kind::read(&fields, steps).map(Self::$kind);
                    return Some((fields, kind));
                })*
                None
            }
        }

        impl std::ops::Deref for $kinds {
            type Target = dyn $interface;

            fn deref(&self) -> &Self::Target {
                match self {
                    $($(#[$only])? Self::$kind(options) => options,)*
                }
            }
        }
    };
}
pub(crate) use registry;
