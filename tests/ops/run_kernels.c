/* Runs `write`, `read` and `attend` without Python, for a processor that is only emulated.
 *
 * The arguments are numbers, and the input is tensors, in the order in which they are taken below. The output is the
 * pages, what was read, and the attention. States are bfloat16, and there is one sequence. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static char **arguments;

static double number(void) { return atof(*++arguments); }

static void *input(size_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) exit(1);
    return data;
}

static Array array(Element element, int64_t heads, int64_t tokens, int64_t width, bool is_input) {
    const int64_t row = width * (element == ELEMENT_F32 ? 4 : 2), bytes = heads * tokens * row;
    return (Array){
        is_input ? input(bytes) : malloc(bytes), element, {1, heads, tokens, width}, {bytes, tokens * row, row}};
}

static void output(const Array *array) { fwrite(array->data, 1, array->byte_stride[0], stdout); }

int main(int count, char **given) {
    arguments = given;
    Context context = {.batch = 1, .threads = 2};
    Layout *layout = &context.layout;
    for (int is_value = 0; is_value < 2; is_value++) {
        Side *s = &layout->sides[is_value];
        s->bits = number(), s->exponent_bits = number(), s->exponent_bias = number();
        s->lowest = number(), s->highest = number(), s->span = number();
        s->width = number(), s->padded_width = number(), s->rotation = number();
        s->is_dynamic = number(), s->is_balanced = number(), s->is_value = is_value;
        s->codes_at = number(), s->words_at = number(), s->centre_at = number(), s->centre_scale_at = number();
        s->exact_at = number(), s->exact_scale_at = number(), s->constants_at = number();
    }
    const int heads = layout->heads = number();
    layout->page_tokens = number(), layout->page_bytes = number(), layout->exact_width = number();
    layout->centre_size = number();
    context.page_count = number(), context.entries = number(), context.constants_stride = number();
    const int tokens = context.length = context.window = context.columns = number();
    const int query_heads = number(), steps = number();
    Attention attention = {.scale = number(), .causal_window = tokens + steps};
    const bool is_latent = attention.is_latent = number();
    const int chosen = number(), key_width = layout->sides[KEYS].width, value_width = layout->sides[VALUES].width;

    context.page_stride = heads * layout->page_bytes;
    context.pages = input(context.page_count * context.page_stride);
    context.table = input(4 * context.entries), context.constants = input(4 * heads * context.constants_stride);
    if (layout->centre_size) {
        context.marks = input(4 * 4);
        context.firsts = array(ELEMENT_F16, heads, FIRST_TOKENS, layout->exact_width, false);
        context.recents = array(ELEMENT_F16, heads, RECENT_TOKENS, layout->exact_width, false);
    }
    Array states[2], history[2];
    for (int is_value = 0; is_value < 2; is_value++) {
        const int width = layout->sides[is_value].width;
        states[is_value] = array(ELEMENT_BF16, heads, tokens, width, true);
        attention.own[is_value] = array(ELEMENT_BF16, heads, steps, width, true);
        history[is_value] = array(ELEMENT_BF16, heads, tokens, width, false);
    }
    attention.query = array(ELEMENT_F32, query_heads, steps, key_width + is_latent * value_width, true);
    attention.output = array(ELEMENT_F32, steps, query_heads, is_latent ? key_width : value_width, false);
    if ((attention.has_chosen = chosen)) { /* Then the step has no tokens of its own. */
        attention.chosen = array(ELEMENT_F32, heads, steps, chosen, true);
        attention.own[KEYS].data = NULL;
    }

    const Kernels *kernels = kernels_for(choose_kernels(NULL), layout);
    fputs(kernels->name, stderr);
    if (!kernels->write(&context, states)) return 1;
    kernels->read(&context, history);
    context.columns += steps;
    if (!kernels->attend(&context, &attention)) return 1;
    fwrite(context.pages, context.page_stride, context.page_count, stdout);
    output(&history[KEYS]), output(&history[VALUES]), output(&attention.output);
}
